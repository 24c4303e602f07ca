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

Kernel PlainRecipe::build() const {
  KernelBuilder kernel("product");
  const Operands o(kernel, product);
  // The tensor cores would cut these to 11 bits.
  const bool is_exact = product.operand == f32;
  const int rows = (has_few_rows ? 16 : 128) / (is_exact ? 2 : 1);
  const int columns = has_few_rows ? 64 : 128;
  const int depth = product.is_scaled() ? kScaleGroup : (has_few_rows ? 64 : 32);

  const Expr across = ceil_div(o.n, columns);
  for (const Expr& block : grid({ceil_div(o.m, rows) * across}, {.threads = kThreads})) {
    const Expr top = let("top", trunc_div(block, across) * rows);
    const Expr left = let("left", trunc_mod(block, across) * columns);
    const Tile a = shared("a_tile", product.operand, {rows, depth});
    const Tile b = product.transpose_b ? shared("b_tile", product.operand, {columns, depth})
                                       : shared("b_tile", product.operand, {depth, columns});
    const Tile total = fragment("total", f32, {rows, columns});
    if (is_exact && !has_few_rows) place_elements(total, holder_in_squares);
    clear(total);

    for (const Expr& step :
         pipelined(ceil_div(o.k, depth), {.stages = product.is_scaled() ? 3 : 4})) {
      copy(o.a.at(top, step * depth), a);
      copy(product.transpose_b ? o.b.at(left, step * depth) : o.b.at(step * depth, left), b);
      if (is_exact) {
        for (const Expr& d : unrolled(depth)) {
          for (auto [i, j] : parallel(rows, columns))
            total(i, j) += a(i, d) * (product.transpose_b ? b(j, d) : b(d, j));
        }
      } else if (product.is_scaled()) {
        const Tile part = fragment("part", f32, {rows, columns});
        gemm(a, b, part, {.transpose_b = true, .clear = true});
        for (auto [i, j] : parallel(rows, columns)) {
          const Expr column = left + j / product.b_scale_rows * product.b_scale_rows;
          total(i, j) +=
              cast(f32, o.a_scale(top + i, step)) * cast(f32, o.b_scale(column, step)) * part(i, j);
        }
      } else {
        gemm(a, b, total, {.transpose_b = product.transpose_b});
      }
    }
    for (auto [i, j] : parallel(rows, columns))
      o.out(top + i, left + j) = o.finish(total(i, j), top + i, left + j);
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
