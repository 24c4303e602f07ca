// The product that `matmul`, `linear` and the experts share: out = activation(a * b + bias).
#pragma once

#include "ops/formats/woven.h"
#include "ops/parameters.h"

namespace tilewright::ops {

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
  /// If there is one, `b` is its words, and the kernel widens them.
  std::optional<Woven> woven;
  /// Whether a whole sum is multiplied by a number for its row, and by one for its column.
  bool has_row_factors = false, has_column_factors = false;
  /// Whether `b` has a matrix for each expert, and a list says which rows get which.
  bool is_grouped = false;

  bool is_scaled() const { return operand == e4m3; }
  Type sum() const { return operand.is_integer() ? i32 : f32; }
  bool operator==(const Product&) const = default;
};

Tensor declare_bias(KernelBuilder& kernel, const Product& product, const Expr& m, const Expr& n);
Expr with_bias_and_activation(const Product& product, const Tensor& bias, const Expr& x,
                              const Expr& row, const Expr& column);

/// Where a tile of the output starts. The rows from `bottom` on are another's, or do not exist.
struct Corner {
  Expr top, left, bottom, expert;
};

/// The parameters with which every kernel of a product starts.
struct Operands {
  Operands(KernelBuilder& kernel, const Product& product);

  /// How many tiles of so many rows there are down the output, and where one of them starts.
  Expr tiles_down(const Expr& rows) const;
  Corner corner(const Expr& down, const Expr& rows, const Expr& left) const;
  /// A grid needs so many blocks down, each of which then does `action` for its tiles.
  Expr blocks_down(const Expr& rows) const;
  void for_own_tiles(const Expr& block, const Expr& rows, const Expr& left,
                     const std::function<void(const Corner&)>& action) const;

  // Rows and columns count from the corner.

  /// Where a tile of `b` starts.
  Part b_at(const Corner& corner, const Expr& column, const Expr& k) const;
  /// So many rows of a woven `b`, with `Woven::kPadding` words of each.
  Part words_at(const Corner& corner, const Expr& column, const Expr& k, int rows) const;
  /// What one of its elements is made of.
  Woven::Source source(const Corner& corner, const Expr& column, const Expr& k) const;
  // Past the edges, these give some other scale.
  Expr a_scale(const Corner& corner, const Expr& row, const Expr& group) const;
  Expr b_scale(const Corner& corner, const Expr& column, const Expr& group) const;

  Expr row_factor(const Corner& corner, const Expr& row) const;
  Expr column_factor(const Corner& corner, const Expr& column) const;

  /// What is to be stored at a place whose products add up to `sum`.
  Expr finish(const Expr& sum, const Corner& corner, const Expr& row, const Expr& column) const;
  /// The same, with the place's two factors at hand.
  Expr finish(const Expr& sum, const Corner& corner, const Expr& row, const Expr& column,
              const Expr& of_row, const Expr& of_column) const;
  /// Unless the place is not the tile's own.
  void store(const Expr& result, const Corner& corner, const Expr& row, const Expr& column) const;

  Product product;
  Expr m, n, k;
  Tensor a, b, out, bias;
  Scales a_scales, b_scales;
  Tensor group_scales, group_zeros;  ///< Of a woven `b`: by expert, group and column.
  Tensor row_factors, column_factors;
  Expr row_step;  ///< From one row's factor to the next: 0 if they share one.
  Tensor tiles;
  Expr usual_tiles;
};

/// Runs on every target, for any sizes and alignment.
struct PlainRecipe {
  Product product;
  bool has_few_rows;

  int rows() const;
  Kernel build() const;
  bool operator==(const PlainRecipe&) const = default;
};

}  // namespace tilewright::ops
