#include "ops/product/ring.h"
#include "support/check.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

/// Tiles are visited in bands of this many rows, which keeps their operands in the L2 cache.
constexpr int kBandRows = 2048;

Tile allocate_b(const RingRecipe& r) {
  if (const std::optional<Woven>& woven = r.product.woven)
    return shared("b_tiles", u32, {r.stages(), r.tiling.columns, r.depth() / woven->per_word()});
  if (r.product.transpose_b)
    return shared("b_tiles", r.product.operand, {r.stages(), r.tiling.columns, r.depth()});
  return shared("b_tiles", r.product.operand, {r.stages(), r.depth(), r.tiling.columns});
}

/// TMA's tiles start on 128 bytes, which one group of 64 columns might not fill. A swizzle would
/// only cost instructions.
Tile allocate_groups(const RingRecipe& r, const std::string& name, const Tensor& from) {
  return shared_by_hand(name, from.type(), {r.stages(), std::max(r.groups(), 2), r.tiling.columns});
}

/// After a shuffle, ptxas keeps a number that was loaded in a uniform register.
Expr count_down(const RingRecipe& r, const Operands& o) {
  const Expr count = o.tiles_down(r.tiling.rows * r.tiling.tall);
  return r.product.is_grouped ? shuffle(count, 0) : count;
}

/// More blocks than the rounds need would only take power from the others, and L2's room.
Expr needed_clusters(const RingRecipe& r, const Expr& places, const Expr& started) {
  if (!r.product.is_grouped || !r.tiling.is_persistent()) return started;
  const Expr rounds = max(trunc_div(places + started - 1, started), 1);
  return shuffle(max(trunc_div(places + rounds - 1, rounds), 1), 0);
}

/// An expert's tiles may be too few for every cluster to have one.
Expr count_rounds(const RingRecipe& r, const Expr& places, const Expr& own, const Expr& clusters) {
  if (!r.has_rounds()) return 1;
  const Expr count = trunc_div(places - 1 - own, clusters) + 1;
  if (!r.product.is_grouped) return let("rounds", count);
  return shuffle(select(own < min(places, clusters), count, 0), 0);
}

/// While the previous kernel ends, idle threads ask for what will be needed first.
void warm_up(const RingBlock& block) {
  const Operands& o = block.o;
  if (block.product.woven) return;
  const Expr left = block.corner(0).left;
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
                     const Expr& started)
    : RingRecipe(recipe),
      o(operands),
      index{block[0] / tiling.cluster(), block[1]},
      rank(block[0] % tiling.cluster()),
      places{count_down(*this, o), tiling.clusters(o.m, o.n)[1]},
      clusters(needed_clusters(*this, places[0] * places[1], started)),
      rounds(count_rounds(*this, places[0] * places[1], index[0], clusters)),
      first_step(tiling.split == 1
                     ? 0
                     : computed_once("first_step", ceil_div(o.k, depth()) * rank / tiling.split)),
      steps(computed_once(
          "steps", ceil_div(o.k, depth()) * (rank % tiling.split + 1) / tiling.split - first_step)),
      scales_by_group(scales_by_group),
      a_tiles(shared_by_hand("a_tiles", product.operand, {stages(), a_rows(), depth()})),
      b_tiles(allocate_b(recipe)),
      a_scales(shared("a_factors", f32, {stages(), a_rows()})),
      b_scales(shared("b_factors", f32, {stages(), tiling.columns / scale_span()})),
      group_scales(allocate_groups(recipe, "scales_of_groups", o.group_scales)),
      group_zeros(allocate_groups(recipe, "zeros_of_groups", o.group_zeros)),
      ring(stages(), 2, tiling.consumers() * tiling.neighbours()) {
  assume((product.is_grouped || rounds > 0) && steps > 0);
  if (product.unquantised) assume(o.k % 16 == 0);
}

Corner RingBlock::corner(const Expr& round) const {
  const auto of_cluster = [&](const Expr& row, const Expr& column) {
    return o.corner(row * tiling.tall + rank % tiling.tall, tiling.rows,
                    (column * tiling.wide + rank / tiling.tall % tiling.wide) * tiling.columns);
  };
  if (!has_rounds()) return of_cluster(index[0], index[1]);
  const auto& [down, across] = places;
  const Expr place = round * clusters + index[0];
  const int band = kBandRows / (tiling.rows * tiling.tall);
  const Expr above = let("above", trunc_div(place, across * band) * band);
  const Expr within = let("within", place - above * across);
  const Expr height = min(down - above, band);
  const Expr column = let("column", trunc_div(within, height));
  return of_cluster(max(above + within - column * height, 0), max(column, 0));
}

void RingBlock::commit(const Expr& turn) const {
  sync_warp();
  for (Taken _ : when(thread_index() % kWarpSize == 0)) ring.commit(turn);
}

void RingBlock::release(const Expr& turn) const {
  tiling.neighbours() == 1 ? ring.release(turn) : ring.release_in_cluster(turn);
}

Expr RingBlock::sharers_of_a() const {
  if (tiling.wide == 1) return {};
  int first_row = 0;
  for (int column = 0; column < tiling.wide; ++column) first_row |= 1 << (column * tiling.tall);
  return Expr(first_row) << (rank % tiling.tall);
}

Expr RingBlock::sharers_of_b() const {
  if (tiling.tall == 1) return {};
  return Expr((1 << tiling.tall) - 1) << (rank / tiling.tall * tiling.tall);
}

Kernel RingRecipe::build() const {
  KernelBuilder kernel(format("product_{}x{}", tiling.rows, tiling.columns),
                       {.implicit_barriers = false});
  const Operands operands(kernel, product);
  const Tensor scales_by_group =
      declare_rows(kernel, "scales_by_group", f32, kernel.dynamic("groups"), operands.m);
  const Expr least_amax = kernel.scalar("least_amax", f32);
  const Expr clusters = kernel.scalar("clusters", i32);
  const Expr lead = kernel.scalar("lead", i32);
  const int consumers = tiling.consumers();
  const int entry = Gpu::registers(threads() * tiling.residents);
  const int wanted =
      registers_needed() + 32 + (pairs_steps() ? a_rows() * tiling.columns / consumers : 0);
  const bool moves_registers = wanted > entry && registers_available() > entry;

  const GridOptions options{threads(), {tiling.cluster(), 1, 1}, tiling.residents};
  const auto [down, across] =
      has_rounds() ? std::array<Expr, 2>{clusters, 1} : tiling.clusters(operands.m, operands.n);
  for (const auto& index : grid({down * tiling.cluster(), across}, options)) {
    if (product.is_grouped) wait_for_previous_launch();  // It lists the tiles.
    const RingBlock block(*this, operands, scales_by_group, index, clusters);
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
      if (!has_rounds()) warm_up(block);
      wait_for_previous_launch();
      consume(block);
    }
    if (tiling.neighbours() > 1) sync_cluster();  // Others may still be releasing slots here.
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
