#include "ops/product/cpu_kernel.h"

#include <algorithm>

#include "support/integers.h"

namespace tilewright::ops {
namespace {

constexpr int kUsualColumns = 64;
constexpr int kMostDepth = 384;
constexpr int kMostOfB = 128 << 10;  ///< Elements, in one step.
constexpr int kMostPanels = 8;
/// Loading and storing the sums takes about as long as this much more depth.
constexpr int kStepCost = 8;
/// Packing a row of A or a column of B takes about as long as this many of their products.
constexpr int64_t kPackingCost = 16;

/// Of one group of K.
Tile scaled_product(const Operands& o, const Tile& a, const Part& b, const Corner& corner,
                    const Expr& row, const Expr& column, const Expr& group) {
  const Expr rows = a.shape()[0];
  Tile part = fragment("part", f32, {rows, kUsualColumns});
  const Tile a_scale = fragment("a_scale", f32, {rows});
  const Tile b_scale = fragment("b_scale", f32, {kUsualColumns});
  const int run = std::min(o.product.b_scale_rows, kUsualColumns);
  gemm(a, b, part, {.transpose_b = true, .clear = true});
  for (const Expr& i : parallel(rows)) a_scale(i) = o.a_scale(corner, row + i, group);
  for (const Expr& j : parallel(kUsualColumns))
    b_scale(j) = o.b_scale(corner, column + j / run * run, group);
  for (auto [i, j] : parallel(rows, kUsualColumns)) part(i, j) *= a_scale(i) * b_scale(j);
  return part;
}

/// Fills a panel that is K x N. Only the words are transposed, and then a vector's lanes, which are
/// columns, all take the same bits of theirs.
void widen_panel(const Operands& o, const Corner& corner, const Expr& column, const Expr& start,
                 const Tile& panels, const Expr& panel) {
  const Woven& woven = *o.product.woven;
  const int depth = woven.stretch();
  const int group = woven.group > 0 ? woven.group : depth;
  const Tile words = shared("words", u32, {Woven::kPadding, kUsualColumns});
  const Tile scales = shared("scales", o.product.operand, {depth / group, kUsualColumns});
  const Tile zeros = shared("zeros", i32, {depth / group, kUsualColumns});
  transpose(o.words_at(corner, column, start, kUsualColumns), words);
  const Expr left = corner.left + column;
  if (woven.group > 0) {
    for (auto [g, j] : parallel(depth / group, kUsualColumns))
      scales(g, j) = woven.scale_of(o.group_scales(corner.expert, start / group + g, left + j));
  }
  if (woven.has_zeros()) copy(o.group_zeros.at(corner.expert, start / group, left), zeros);
  for (auto [k, j] : parallel(depth, kUsualColumns)) {
    const Woven::Source source{words(woven.word_of(k), j), scales(k / group, j),
                               zeros(k / group, j)};
    panels(panel, k, j) = woven.value(o.product.operand, source, k);
  }
}

}  // namespace

CpuRecipe CpuRecipe::fitting(const Product& product, bool has_few_rows, int64_t columns,
                             int64_t depth) {
  CpuRecipe recipe{product, has_few_rows, kUsualColumns, kScaleGroup};
  if (product.woven) recipe.depth = product.woven->stretch();
  if (product.is_scaled() || product.woven || has_few_rows) return recipe;
  if (round_up(columns, 48) < round_up(columns, kUsualColumns)) recipe.panel_columns = 48;
  const auto time = [&](int step) { return pieces(depth, step) * (step + kStepCost); };
  for (int step = 16; step <= kMostDepth; step += 16) {
    if (time(step) < time(recipe.depth)) recipe.depth = step;
  }
  return recipe;
}

int CpuRecipe::most_panels() const {
  // With few rows the time goes into reading B, which is quickest from few places at once.
  if (has_few_rows && product.transpose_b) return 1;
  return std::min(kMostOfB / (depth * panel_columns), kMostPanels);
}

CpuBlock choose_block(const CpuRecipe& recipe, int64_t rows, int64_t columns, int threads) {
  const int64_t all_strips = pieces(rows, recipe.strip_rows());
  const int64_t all_panels = pieces(columns, recipe.panel_columns);
  CpuBlock best{1, 1};
  int64_t least = INT64_MAX;
  for (int64_t strips = std::min<int64_t>(all_strips, recipe.most_strips()); strips > 0; --strips) {
    for (int64_t panels = std::min<int64_t>(all_panels, recipe.most_panels()); panels > 0;
         --panels) {
      const int64_t height = strips * recipe.strip_rows();
      const int64_t width = panels * recipe.panel_columns;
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
  const Expr block_strips = clamp(kernel.scalar("strips", i32), 1, most_strips());
  const Expr block_panels = clamp(kernel.scalar("panels", i32), 1, most_panels());
  const int rows = strip_rows();
  const int columns = panel_columns;
  const bool transposes = product.transpose_b && !product.woven;
  const Expr height = block_strips * rows;
  const Expr width = block_panels * columns;
  const Expr steps = max(ceil_div(o.k, depth), 1);

  const auto multiply = [&](const Corner& corner) {
    const Expr strips = min(block_strips, ceil_div(corner.bottom - corner.top, rows));
    const Expr panels = min(block_panels, ceil_div(o.n - corner.left, columns));
    const Tile a = shared("a_strip", product.operand, {rows, depth});
    const Tile b = transposes
                       ? shared("b_panels", product.operand, {most_panels(), columns, depth})
                       : shared("b_panels", product.operand, {most_panels(), depth, columns});
    const Tile total =
        fragment("total", product.sum(), {most_strips(), most_panels(), rows, columns});

    for (const Expr& step : serial(steps)) {
      for (const Expr& panel : serial(panels)) {
        if (product.woven) {
          widen_panel(o, corner, panel * columns, step * depth, b, panel);
        } else {
          copy(o.b_at(corner, panel * columns, step * depth), b.at(panel, all, all));
        }
      }
      for (const Expr& strip : serial(strips)) {
        const Expr row = strip * rows;
        copy(o.a.at(corner.top + row, step * depth), a);
        for (const Expr& panel : serial(panels)) {
          const Part matrix = b.at(panel, all, all);
          const Part sums = total.at(strip, panel, all, all);
          if (product.is_scaled()) {
            for (Taken _ : when(step == 0)) clear(sums);
            for (Taken _ : when(o.k > 0)) {
              const Tile part = scaled_product(o, a, matrix, corner, row, panel * columns, step);
              for (auto [i, j] : parallel(rows, columns)) total(strip, panel, i, j) += part(i, j);
            }
          } else {
            gemm(a, matrix, sums, {.transpose_b = transposes, .clear = step == 0});
          }
        }
        for (Taken _ : when(step == steps - 1)) {
          for (auto [i, panel, j] : parallel(rows, panels, columns)) {
            const Expr column = panel * columns + j;
            o.store(o.finish(total(strip, panel, i, j), corner, row + i, column), corner, row + i,
                    column);
          }
        }
      }
    }
  };
  for (auto [down, across] : grid({o.blocks_down(height), ceil_div(o.n, width)}))
    o.for_own_tiles(down, height, across * width, multiply);
  return kernel.finish();
}

}  // namespace tilewright::ops
