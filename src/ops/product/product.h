// The product that `matmul` and `linear` share: out = activation(a * b + bias).
#pragma once

#include "ops/parameters.h"

namespace tilewright::ops {

/// The depth, and the rows of a weight, that share a scale.
inline constexpr int kScaleGroup = 128;
/// The least that the largest magnitude in a block of a weight counts as.
inline constexpr double kWeightFloor = 1e-4;

enum class Activation : uint8_t { None, Relu, Gelu, GeluTanh, Silu };

/// All but the sizes, which no kernel is compiled for.
struct Product {
  Type operand;  ///< With `e4m3`, both sides have scales.
  Type out;
  bool transpose_b = true;
  /// No running kernel writes `b`, so it may be read before the previous one has ended.
  bool is_b_settled = false;
  std::optional<Type> bias;
  bool has_bias_rows = false;
  Activation activation = Activation::None;
  Type a_scale = f32;
  Type b_scale = f32;
  int b_scale_rows = kScaleGroup;
  /// If there is one, `a` has this type and no scales, and the kernel quantises it.
  std::optional<Type> unquantised;

  bool is_scaled() const { return operand == e4m3; }
  bool operator==(const Product&) const = default;
};

/// The parameters with which every kernel of a product starts.
struct Operands {
  Operands(KernelBuilder& kernel, const Product& product);

  /// What is to be stored at a place whose products add up to `sum`.
  Expr finish(const Expr& sum, const Expr& row, const Expr& column) const;
  // Past the edges, these give some other scale.
  Expr a_scale(const Expr& row, const Expr& group) const;
  Expr b_scale(const Expr& column, const Expr& group) const;

  Product product;
  Expr m, n, k;
  Tensor a, b, out, bias;
  Scales a_scales, b_scales;
};

/// Runs on every target, for any sizes and alignment.
struct PlainRecipe {
  Product product;
  bool has_few_rows;

  Kernel build() const;
  bool operator==(const PlainRecipe&) const = default;
};

}  // namespace tilewright::ops
