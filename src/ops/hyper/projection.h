// The kernels that multiply a token's streams by the weight of `mhc_pre`.
//
// Each gives tokens x parts x sums, where a part covers some of the columns. On a GPU the weight is
// taken as the sum of two `bf16`, which keeps 16 of its bits.
#pragma once

#include "ops/hyper/split.h"

namespace tilewright::ops {

/// What rounding to `bf16` loses.
inline Expr low_part(const Expr& value) { return cast(f32, value) - cast(f32, cast(bf16, value)); }

/// For any target. Takes `x` as a matrix, the weight, and the sums.
struct ProjectionRecipe {
  static constexpr int kDepth = 128;
  static constexpr int64_t kMostParts = 32;  ///< One thread adds them up.

  Streams streams;
  Mixes mixes;
  bool is_on_host;

  int rows() const { return is_on_host ? 16 : 64; }
  /// As many as keep the device busy.
  int64_t parts(int64_t tokens, int processors) const;
  Kernel build() const;
  bool operator==(const ProjectionRecipe&) const = default;
};

/// The whole operator for many tokens on Hopper, which reads `x` only once. After the operands of a
/// `SplitRecipe`, takes `x` by stream and in words of `u32`, the weight as mixes x streams x width,
/// the number of clusters, and `y`.
struct ResidentRecipe {
  Streams streams;
  Mixes mixes;

  bool suits(const Machine& machine, const Strided& x) const;
  /// The blocks of a cluster.
  int parts() const;
  int64_t clusters(int64_t tokens, int processors) const;
  Kernel build() const;
  bool operator==(const ResidentRecipe&) const = default;
};

}  // namespace tilewright::ops
