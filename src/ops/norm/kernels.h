// The norms' kernels. Layer norm is RMS norm of the centred row, with a bias.
#pragma once

#include "ops/rows.h"

namespace tilewright::ops {

struct Norm {
  bool is_centred;
  Type input;
  int64_t columns;
  std::optional<Type> weight;

  bool operator==(const Norm&) const = default;
};

/// Takes `x`, the weight, the bias, epsilon and `y`.
struct NormRecipe {
  Norm norm;
  std::optional<Type> bias;

  Kernel build() const;
  bool operator==(const NormRecipe&) const = default;
};

/// Takes `dy`, `x`, the weight, epsilon, `dx`, and the partial gradients of the weight and the
/// bias. Those have `rows().height()` rows for each block, and so decide how many there are.
struct NormBackwardRecipe {
  Norm norm;

  Rows rows() const;
  Kernel build() const;
  bool operator==(const NormBackwardRecipe&) const = default;
};

/// Takes a matrix, and a vector for the sum of its rows.
struct SumRowsRecipe {
  Kernel build() const;
  bool operator==(const SumRowsRecipe&) const = default;
};

}  // namespace tilewright::ops
