// The kernels that code and decode matrices.
#pragma once

#include "ops/formats/format.h"

namespace tilewright::ops {

/// For each row, its largest magnitude or the sum of them, over a divisor and not below a least
/// value; or NaN if one is not finite. Takes `x`, the results, and those two numbers.
struct MeasureRecipe {
  Type input;
  bool sums;

  Kernel build() const;
  bool operator==(const MeasureRecipe&) const = default;
};

/// For the formats that no `Scheme` has. Takes `x`, the codes, the scales, the zeros, the outer
/// scales, how many rows share one of those, and the `LiveRows`. Ternary codes get a byte each.
struct EncodeRecipe {
  Format format;
  Type input, scale;
  int group;
  std::optional<Type> decoded;  ///< As in a `Coding`.
  bool counts_rows;

  Kernel build() const;
  bool operator==(const EncodeRecipe&) const = default;
};

/// For activations, each row of which has an outer scale. Takes `x`, the decoded values as `bf16`,
/// the outer scales, the least of those, and the `LiveRows`.
struct RoundToNvfp4Recipe {
  Type input;
  int64_t columns;
  bool counts_rows;

  Kernel build() const;
  bool operator==(const RoundToNvfp4Recipe&) const = default;
};

/// Gives `(code - zero) * scale`. Takes the codes, the scales and the zeros with their strides, and
/// the result.
struct DecodeRecipe {
  Type code;
  std::optional<Type> scale;
  bool has_zeros;
  int group;
  Type out;

  Kernel build() const;
  bool operator==(const DecodeRecipe&) const = default;
};

/// Gives bytes that are the transposed codes. It takes those and the result.
struct TransposeRecipe {
  Type code;

  Kernel build() const;
  bool operator==(const TransposeRecipe&) const = default;
};

}  // namespace tilewright::ops
