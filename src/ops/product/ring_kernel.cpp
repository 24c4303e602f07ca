#include "ops/product/ring.h"
#include "support/check.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

/// Tiles are visited in bands of this many rows, which keeps their operands in the L2 cache.
constexpr int kBandRows = 2048;

Tile allocate_b(const RingRecipe& r) {
  if (r.product.transpose_b)
    return shared("b_tiles", r.product.operand, {r.stages(), r.tiling.columns, r.depth()});
  return shared("b_tiles", r.product.operand, {r.stages(), r.depth(), r.tiling.columns});
}

/// While the previous kernel ends, idle threads ask for what will be needed first.
void warm_up(const RingBlock& block) {
  const Operands& o = block.o;
  const auto [top, left] = block.corner(0);
  const Expr start = block.first_step * block.depth();
  if (!block.product.is_b_settled) {
    const Slice columns{left, left + block.tiling.columns};
    const Slice depth{start, start + block.stages() * block.depth()};
    prefetch(block.product.transpose_b ? o.b.at(columns, depth) : o.b.at(depth, columns));
  }
  if (block.product.unquantised)
    prefetch(o.a.at(Slice{0, block.tiling.rows}, Slice{start, start + 32 * block.depth()}));
  if (block.product.is_scaled() && block.product.b_scale_rows > 1) {
    const Expr first = o.b_scales.position(left / kScaleGroup, block.first_step);
    prefetch(o.b_scales.memory().at(Slice{first, first + 160}));
  }
}

}  // namespace

RingBlock::RingBlock(const RingRecipe& recipe, const Operands& operands,
                     const Tensor& scales_by_group, const std::array<Expr, 2>& block,
                     const Expr& blocks)
    : RingRecipe(recipe),
      o(operands),
      index{block[0] / tiling.split, block[1]},
      blocks(blocks),
      rank(block[0] % tiling.split),
      down(ceil_div(o.m, tiling.rows)),
      across(ceil_div(o.n, tiling.columns)),
      rounds(tiling.is_persistent()
                 ? let("rounds", trunc_div(down * across - 1 - index[0], blocks) + 1)
                 : 1),
      first_step(tiling.split == 1
                     ? 0
                     : computed_once("first_step", ceil_div(o.k, depth()) * rank / tiling.split)),
      steps(
          computed_once("steps", ceil_div(o.k, depth()) * (rank + 1) / tiling.split - first_step)),
      scales_by_group(scales_by_group),
      a_tiles(shared("a_tiles", product.operand, {stages(), a_rows(), depth()})),
      b_tiles(allocate_b(recipe)),
      a_scales(shared("a_factors", f32, {stages(), a_rows()})),
      b_scales(shared("b_factors", f32, {stages(), tiling.columns / scale_span()})),
      ring(stages(), 2, tiling.consumers()) {
  assume(rounds > 0 && steps > 0);
  if (product.unquantised) assume(o.k % 16 == 0);
}

Corner RingBlock::corner(const Expr& round) const {
  if (!tiling.is_persistent()) return {index[0] * tiling.rows, index[1] * tiling.columns};
  const Expr tile = round * blocks + index[0];
  const int band = kBandRows / tiling.rows;
  const Expr above = let("above", trunc_div(tile, across * band) * band);
  const Expr within = let("within", tile - above * across);
  const Expr height = min(down - above, band);
  const Expr column = let("column", trunc_div(within, height));
  return {let("top", max(above + within - column * height, 0) * tiling.rows),
          let("left", max(column, 0) * tiling.columns)};
}

void RingBlock::commit(const Expr& turn) const {
  sync_warp();
  for (Taken _ : when(thread_index() % kWarpSize == 0)) ring.commit(turn);
}

Kernel RingRecipe::build() const {
  KernelBuilder kernel(format("product_{}x{}", tiling.rows, tiling.columns),
                       {.implicit_barriers = false});
  const Operands operands(kernel, product);
  const Tensor scales_by_group =
      declare_rows(kernel, "scales_by_group", f32, kernel.dynamic("groups"), operands.m);
  const Expr least_amax = kernel.scalar("least_amax", f32);
  const Expr blocks = kernel.scalar("blocks", i32);
  const Expr lead = kernel.scalar("lead", i32);
  const int consumers = tiling.consumers();
  const int entry = Gpu::registers(threads() * tiling.residents);
  const int wanted =
      registers_needed() + 32 + (pairs_steps() ? a_rows() * tiling.columns / consumers : 0);
  const bool moves_registers = wanted > entry && registers_available() > entry;

  const GridOptions options{threads(), {tiling.split, 1, 1}, tiling.residents};
  const bool persists = tiling.is_persistent();
  const Expr down = persists ? blocks : ceil_div(operands.m, tiling.rows) * tiling.split;
  for (const auto& index :
       grid({down, persists ? 1 : ceil_div(operands.n, tiling.columns)}, options)) {
    const RingBlock block(*this, operands, scales_by_group, index, blocks);
    for (Taken _ :
         role({consumers, threads() - consumers, moves_registers ? producer_registers() : 0})) {
      for (Taken _ : role({consumers, kWarpSize})) produce(block, lead);
      // A role loads by TMA as one, so feeders that load have a role each.
      const int each = (product.unquantised ? kFeeders : 1) * kWarpSize;
      for (int first = consumers + kWarpSize; first < threads(); first += each) {
        for (Taken _ : role({first, each})) feed(block, least_amax);
      }
    }
    for (Taken _ : role({0, consumers, moves_registers ? registers_available() : 0})) {
      if (!tiling.is_persistent()) warm_up(block);
      wait_for_previous_launch();
      consume(block);
    }
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
