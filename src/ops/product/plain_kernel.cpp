#include "ops/product/product.h"
#include "tilewright/expert.h"

namespace tilewright::ops {
namespace {

constexpr int kThreads = 256;

/// Gives each thread squares of 4 x 4, so that it uses every element that it loads several times.
Expr holder_in_squares(const std::vector<Expr>& index, const Expr& /*replica*/) {
  return index[0] / 4 % 16 * 16 + index[1] / 4 % 16;
}

}  // namespace

int PlainRecipe::rows() const {
  return (has_few_rows ? 16 : 128) / (product.operand == f32 ? 2 : 1);
}

Kernel PlainRecipe::build() const {
  KernelBuilder kernel("product");
  const Operands o(kernel, product);
  // The tensor cores would cut these to 11 bits.
  const bool is_exact = product.operand == f32;
  const int rows = this->rows();
  const int columns = has_few_rows ? 64 : 128;
  const int depth = product.operand.bits == 8 ? kScaleGroup : (has_few_rows ? 64 : 32);

  const auto multiply = [&](const Corner& corner) {
    const Tile a = shared("a_tile", product.operand, {rows, depth});
    const Tile b = product.transpose_b ? shared("b_tile", product.operand, {columns, depth})
                                       : shared("b_tile", product.operand, {depth, columns});
    const Tile total = fragment("total", product.sum(), {rows, columns});
    if (is_exact && !has_few_rows) place_elements(total, holder_in_squares);
    clear(total);

    for (const Expr& step :
         pipelined(ceil_div(o.k, depth), {.stages = depth == kScaleGroup ? 3 : 4})) {
      copy(o.a.at(corner.top, step * depth), a);
      if (product.woven) {
        for (auto [j, d] : parallel(columns, depth)) {
          const Expr k = step * depth + d;
          b(j, d) = product.woven->value(product.operand, o.source(corner, j, k), k);
        }
      } else {
        copy(o.b_at(corner, 0, step * depth), b);
      }
      if (is_exact) {
        for (const Expr& d : unrolled(depth)) {
          for (auto [i, j] : parallel(rows, columns))
            total(i, j) += a(i, d) * (product.transpose_b ? b(j, d) : b(d, j));
        }
      } else if (product.is_scaled()) {
        const Tile part = fragment("part", f32, {rows, columns});
        gemm(a, b, part, {.transpose_b = true, .clear = true});
        for (auto [i, j] : parallel(rows, columns)) {
          const Expr column = j / product.b_scale_rows * product.b_scale_rows;
          total(i, j) += cast(f32, o.a_scale(corner, i, step)) *
                         cast(f32, o.b_scale(corner, column, step)) * part(i, j);
        }
      } else {
        gemm(a, b, total, {.transpose_b = product.transpose_b});
      }
    }
    for (auto [i, j] : parallel(rows, columns))
      o.store(o.finish(total(i, j), corner, i, j), corner, i, j);
  };
  const Expr across = ceil_div(o.n, columns);
  for (const Expr& block : grid({o.blocks_down(rows) * across}, {.threads = kThreads}))
    o.for_own_tiles(trunc_div(block, across), rows, trunc_mod(block, across) * columns, multiply);
  return kernel.finish();
}

}  // namespace tilewright::ops
