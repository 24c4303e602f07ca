#include "ops/product/cpu_kernel.h"

#include <algorithm>

#include "support/integers.h"

namespace tilewright::ops {
namespace {

constexpr int kPanelColumns = 64;
constexpr int kDepth = kScaleGroup;
constexpr int kMostStrips = 11;
constexpr int kMostPanels = 8;
/// Packing a row of A or a column of B takes about as long as this many of their products.
constexpr int64_t kPackingCost = 16;

/// Of one group of K.
Tile scaled_product(const Operands& o, const Tile& a, const Part& b, const Expr& top,
                    const Expr& left, const Expr& group) {
  const Expr rows = a.shape()[0];
  Tile part = fragment("part", f32, {rows, kPanelColumns});
  const Tile a_scale = fragment("a_scale", f32, {rows});
  const Tile b_scale = fragment("b_scale", f32, {kPanelColumns});
  const int run = std::min(o.product.b_scale_rows, kPanelColumns);
  gemm(a, b, part, {.transpose_b = true, .clear = true});
  for (const Expr& i : parallel(rows)) a_scale(i) = o.a_scale(top + i, group);
  for (const Expr& j : parallel(kPanelColumns)) b_scale(j) = o.b_scale(left + j / run * run, group);
  for (auto [i, j] : parallel(rows, kPanelColumns)) part(i, j) *= a_scale(i) * b_scale(j);
  return part;
}

}  // namespace

CpuBlock choose_block(const CpuRecipe& recipe, int64_t rows, int64_t columns, int threads) {
  const int64_t all_strips = pieces(rows, recipe.strip_rows());
  const int64_t all_panels = pieces(columns, kPanelColumns);
  // With few rows the time goes into reading B, which is quickest from few places at once.
  const int64_t most_panels = recipe.has_few_rows && recipe.product.transpose_b ? 1 : kMostPanels;
  CpuBlock best{1, 1};
  int64_t least = INT64_MAX;
  for (int64_t strips = std::min<int64_t>(all_strips, kMostStrips); strips > 0; --strips) {
    for (int64_t panels = std::min(all_panels, most_panels); panels > 0; --panels) {
      const int64_t height = strips * recipe.strip_rows();
      const int64_t width = panels * kPanelColumns;
      const int64_t blocks = pieces(all_strips, strips) * pieces(all_panels, panels);
      const int64_t time =
          pieces(blocks, threads) * (height * width + kPackingCost * (height + width));
      if (time >= least) continue;
      least = time;
      best = {strips, panels};
    }
  }
  return best;
}

Kernel CpuRecipe::build() const {
  KernelBuilder kernel("product");
  const Operands o(kernel, product);
  const Expr most_strips = clamp(kernel.scalar("strips", i32), 1, kMostStrips);
  const Expr most_panels = clamp(kernel.scalar("panels", i32), 1, kMostPanels);
  const int rows = strip_rows();
  const Expr height = most_strips * rows;
  const Expr width = most_panels * kPanelColumns;

  for (auto [down, across] : grid({ceil_div(o.m, height), ceil_div(o.n, width)})) {
    const Expr top = down * height;
    const Expr left = across * width;
    const Expr strips = min(most_strips, ceil_div(o.m - top, rows));
    const Expr panels = min(most_panels, ceil_div(o.n - left, kPanelColumns));
    const Tile a = shared("a_strip", product.operand, {rows, kDepth});
    const Tile b = product.transpose_b
                       ? shared("b_panels", product.operand, {kMostPanels, kPanelColumns, kDepth})
                       : shared("b_panels", product.operand, {kMostPanels, kDepth, kPanelColumns});
    const Tile total = fragment("total", f32, {kMostStrips, kMostPanels, rows, kPanelColumns});

    for (auto [strip, panel, i, j] : parallel(strips, panels, rows, kPanelColumns))
      total(strip, panel, i, j) = 0.0;
    for (const Expr& step : serial(ceil_div(o.k, kDepth))) {
      for (const Expr& panel : serial(panels)) {
        const Expr column = left + panel * kPanelColumns;
        copy(product.transpose_b ? o.b.at(column, step * kDepth) : o.b.at(step * kDepth, column),
             b.at(panel, all, all));
      }
      for (const Expr& strip : serial(strips)) {
        const Expr row = top + strip * rows;
        copy(o.a.at(row, step * kDepth), a);
        for (const Expr& panel : serial(panels)) {
          const Part matrix = b.at(panel, all, all);
          if (product.is_scaled()) {
            const Tile part = scaled_product(o, a, matrix, row, left + panel * kPanelColumns, step);
            for (auto [i, j] : parallel(rows, kPanelColumns))
              total(strip, panel, i, j) += part(i, j);
          } else {
            gemm(a, matrix, total.at(strip, panel, all, all), {.transpose_b = product.transpose_b});
          }
        }
      }
    }
    for (const Expr& strip : serial(strips)) {
      for (auto [i, panel, j] : parallel(rows, panels, kPanelColumns)) {
        const Expr row = top + strip * rows + i;
        const Expr column = left + panel * kPanelColumns + j;
        o.out(row, column) = o.finish(total(strip, panel, i, j), row, column);
      }
    }
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
