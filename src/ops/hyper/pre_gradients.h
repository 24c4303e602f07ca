// The kernels of `mhc_pre_backward`, in the order of their launches. The split's own comes second.
#pragma once

#include "ops/hyper/split.h"

namespace tilewright::ops {

/// Takes `x`, `dy`, perhaps a gradient of `pre`, and the norm's epsilon. Then the whole gradient of
/// `pre`, and each token's factor of the norm.
struct PreDotsRecipe {
  Streams streams;
  bool has_pre;

  Kernel build() const;
  bool operator==(const PreDotsRecipe&) const = default;
};

/// A token's `dx` is a weighted sum of the weight's rows, `dy` and `x`. This is where those factors
/// lie in its row of a matrix.
struct Factors {
  Mixes mixes;

  Expr of_dy(const Expr& stream) const { return mixes.count() + stream; }
  int of_x() const { return mixes.count() + mixes.streams; }
  /// Whole vectors.
  int columns() const { return (of_x() + 4) / 4 * 4; }
};

/// After `SplitParameters`, takes the mixes, their gradient through the split, perhaps another, the
/// norm's factors, the columns of a token, and the `Factors`.
struct PreFactorsRecipe {
  Mixes mixes;
  bool has_mixes;

  Kernel build() const;
  bool operator==(const PreFactorsRecipe&) const = default;
};

/// Takes `x`, `dy`, the weight as mixes x streams x width, the `Factors`, `dx`, and for each group
/// of tokens a gradient of the weight. A thread keeps its columns of both in registers.
struct PreGradientsRecipe {
  Streams streams;
  Mixes mixes;

  /// As many as keep the device busy.
  int64_t groups(int64_t tokens, int processors) const;
  Kernel build() const;
  bool operator==(const PreGradientsRecipe&) const = default;
};

}  // namespace tilewright::ops
