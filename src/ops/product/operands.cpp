#include <numbers>

#include "ops/product/grouping.h"
#include "ops/product/product.h"

namespace tilewright::ops {
namespace {

Expr activate(Activation activation, const Expr& x) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  switch (activation) {
    case Activation::None: break;
    case Activation::Relu: return select(x < 0.0, 0.0, x);
    case Activation::Gelu: return 0.5 * x * (1.0 + erf(x * (1 / sqrt2)));
    case Activation::GeluTanh:
      return x * sigmoid((2 * sqrt2 * inv_sqrtpi) * (x + 0.044715 * x * x * x));
    case Activation::Silu: return x * sigmoid(x);
  }
  return x;
}

Tensor declare_b(KernelBuilder& kernel, const Product& product, const Expr& n, const Expr& k) {
  if (!product.transpose_b) return declare_rows(kernel, "b", product.operand, k, n);
  const Expr rows = product.is_grouped ? kernel.dynamic("b_rows") : n;
  if (product.woven) return kernel.input("b", u32, {rows, kernel.dynamic("words")});
  return declare_rows(kernel, "b", product.operand, rows, k);
}

}  // namespace

Tensor declare_bias(KernelBuilder& kernel, const Product& product, const Expr& m, const Expr& n) {
  if (product.has_bias_rows) return declare_rows(kernel, "bias", product.bias.value_or(f32), m, n);
  return kernel.input("bias", product.bias.value_or(f32), {n});
}

Expr with_bias_and_activation(const Product& product, const Tensor& bias, const Expr& x,
                              const Expr& row, const Expr& column) {
  if (!product.bias) return activate(product.activation, x);
  return activate(product.activation,
                  x + cast(f32, product.has_bias_rows ? bias(row, column) : bias(column)));
}

Operands::Operands(KernelBuilder& kernel, const Product& product)
    : product(product),
      m(kernel.dynamic("m")),
      n(kernel.dynamic("n")),
      k(kernel.dynamic("k")),
      a(declare_rows(kernel, "a", product.unquantised.value_or(product.operand), m, k)),
      b(declare_b(kernel, product, n, k)),
      out(kernel.input("out", product.out, {m, n})),
      bias(declare_bias(kernel, product, m, n)),
      a_scales(kernel, "a_scales", product.a_scale),
      b_scales(kernel, "b_scales", product.b_scale),
      group_scales(kernel.input(
          "group_scales", product.woven ? product.woven->scale : f32,
          {kernel.dynamic("experts"), kernel.dynamic("b_groups"), kernel.dynamic("padded_n")})),
      group_zeros(kernel.input("group_zeros", i8, group_scales.shape())),
      row_factors(kernel.input("row_factors", f32, {kernel.dynamic("row_span")})),
      column_factors(kernel.input("column_factors", f32, {kernel.dynamic("factors")})),
      row_step(kernel.scalar("row_step", i32)),
      tiles(kernel.input("tiles", i32, {kernel.dynamic("capacity"), kTileFields})),
      usual_tiles(kernel.scalar("usual_tiles", i32)) {}

Expr Operands::tiles_down(const Expr& rows) const {
  return product.is_grouped ? computed_once("listed", tiles(0, 0)) : ceil_div(m, rows);
}

Corner Operands::corner(const Expr& down, const Expr& rows, const Expr& left) const {
  if (!product.is_grouped) return {let("top", down * rows), let("left", left), m, 0};
  Corner found{let("top", tiles(down + 1, kTop)), let("left", left),
               let("bottom", tiles(down + 1, kBottom)), let("expert", tiles(down + 1, kExpert))};
  assume(found.top >= 0 && found.expert >= 0);
  return found;
}

Expr Operands::blocks_down(const Expr& rows) const {
  return product.is_grouped ? usual_tiles : ceil_div(m, rows);
}

void Operands::for_own_tiles(const Expr& block, const Expr& rows, const Expr& left,
                             const std::function<void(const Corner&)>& action) const {
  if (!product.is_grouped) return action(corner(block, rows, left));
  const Expr count = ceil_div(tiles_down(rows) - block, usual_tiles);
  for (const Expr& turn : serial(count)) action(corner(block + turn * usual_tiles, rows, left));
}

Part Operands::b_at(const Corner& corner, const Expr& column, const Expr& start) const {
  const Expr across = corner.expert * n + corner.left + column;
  if (product.woven) return b.at(across, start / product.woven->per_word());
  return product.transpose_b ? b.at(across, start) : b.at(start, across);
}

Part Operands::words_at(const Corner& corner, const Expr& column, const Expr& start,
                        int rows) const {
  const Expr row = corner.expert * n + corner.left + column;
  const Expr word = start / product.woven->per_word();
  return b.at(Slice{row, row + rows}, Slice{word, word + Woven::kPadding});
}

Woven::Source Operands::source(const Corner& corner, const Expr& column, const Expr& at) const {
  const Woven& woven = *product.woven;
  const Expr across = corner.left + column;
  const Expr group = at / std::max(woven.group, 1);
  return {b(corner.expert * n + across, woven.word_of(at)),
          woven.scale_of(group_scales(corner.expert, group, across)),
          group_zeros(corner.expert, group, across)};
}

Expr Operands::a_scale(const Corner& corner, const Expr& row, const Expr& group) const {
  return a_scales(min(corner.top + row, corner.bottom - 1), group);
}

Expr Operands::b_scale(const Corner& corner, const Expr& column, const Expr& group) const {
  const int rows = product.b_scale_rows;
  return b_scales(corner.expert * ceil_div(n, rows) + min(corner.left + column, n - 1) / rows,
                  group);
}

Expr Operands::row_factor(const Corner& corner, const Expr& row) const {
  return row_factors((corner.top + row) * row_step);
}

Expr Operands::column_factor(const Corner& corner, const Expr& column) const {
  const double gain = product.woven ? product.woven->gain() : 1;
  return column_factors(corner.expert * n + corner.left + column) * (1 / gain);
}

Expr Operands::finish(const Expr& sum, const Corner& corner, const Expr& row,
                      const Expr& column) const {
  return finish(sum, corner, row, column, row_factor(corner, row), column_factor(corner, column));
}

Expr Operands::finish(const Expr& sum, const Corner& corner, const Expr& row, const Expr& column,
                      const Expr& of_row, const Expr& of_column) const {
  if (product.out.is_integer()) return sum;
  const Expr down = corner.top + row;
  const Expr across = corner.left + column;
  Expr result = cast(f32, sum);
  if (product.has_column_factors) result = result * of_column;
  if (product.has_row_factors) result = result * of_row;
  return with_bias_and_activation(product, bias, result, down, across);
}

void Operands::store(const Expr& result, const Corner& corner, const Expr& row,
                     const Expr& column) const {
  for (Taken _ : when(!product.is_grouped || corner.top + row < corner.bottom))
    out(corner.top + row, corner.left + column) = result;
}

}  // namespace tilewright::ops
