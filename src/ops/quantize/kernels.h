// The quantisers' kernels. After its own tensors, each takes the codes, the scales with their two
// strides, and the least amax.
#pragma once

#include "ops/quantize/scheme.h"
#include "tilewright/language.h"

namespace tilewright::ops {

/// Takes `x`. In place, it has no codes and no scales.
struct QuantizeRecipe {
  Scheme scheme;
  Type input;
  int64_t columns;
  bool in_place = false;

  Kernel build() const;
  bool operator==(const QuantizeRecipe&) const = default;
};

/// Takes `x`, the weight and epsilon.
struct NormQuantizeRecipe {
  Scheme scheme;
  Type input;
  int64_t columns;
  std::optional<Type> weight;

  Kernel build() const;
  bool operator==(const NormQuantizeRecipe&) const = default;
};

/// Takes the two halves of `x`, the rows' weights, the limit and the `LiveRows`. With no scheme,
/// the codes are floats like `x`, and there are no scales.
struct SwigluRecipe {
  std::optional<Scheme> scheme;
  Type input;
  int64_t columns;
  std::optional<Type> row_weights;
  bool is_limited;
  bool counts_rows;

  Kernel build() const;
  bool operator==(const SwigluRecipe&) const = default;
};

}  // namespace tilewright::ops
