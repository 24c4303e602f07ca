#include "ops/latent/staged.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

using Block = StagedBlock;

/// ptxas keeps the operands of wgmma out of the first 24 registers, so 128 sums need 160.
constexpr int kOfSummers = 160, kOfScorer = 184;

void sync_summers() { sync_threads(Block::kOfSummers, Block::kSummers); }

void multiply_rows(const Block& block, const Expr& slot, const Tile& total) {
  const Tile factor = fragment("factor", f32, {Block::kRows});
  copy(block.factors.at(slot, all), factor);
  for (auto [i, d] : parallel(Block::kRows, total.shape()[1])) total(i, d) *= factor(i);
}

void rescale(const Block& block, const Expr& slot, const Tile& total) {
  const Tile pair = local("pair", f32, {2});
  for (const Expr& i : vectorized(2))
    pair(i) = block.factors(slot, thread_index() % kWarpSize * 2 + i);
  for (Taken _ : when(ballot((pair(0) != 1) | (pair(1) != 1)) != 0))
    multiply_rows(block, slot, total);
}

void store_result(const Block& block, const Expr& slot, const Tile& total) {
  const LatentOperands& o = block.o;
  const Destination to = block.destination(slot);
  const Slice columns{0, o.form.value_dim};
  const auto through_slot = [&] {
    copy(total, block.slots.at(slot, all, columns));
    fence_proxy();
    sync_summers();
    start_store(block.slots.at(slot, all, columns),
                o.out.at(to.list, Slice{to.row, to.row + Block::kRows}, columns));
    wait_for_store_reads();
  };
  multiply_rows(block, slot, total);
  assume(to.list >= 0 && to.row >= 0);
  o.deliver(to, through_slot, [&] { copy(total, o.parts(to.part, to.in_band, 0)); });
}

void sum_values(const Block& block) {
  const int width = block.o.form.value_dim;
  const Gatherer gatherer(block);
  const Turn next(Block::kSlots);
  const auto refill = [&] {
    gatherer.land(next);
    wait_for_gemms();
    sync_summers();
    gatherer.fill(next);
    next.advance();
  };
  for (Taken _ : repeat_while(next.is_in_first_lap())) refill();
  const Element steps = var("steps", i32, block.steps(block.ring.acquire(next.now())));
  for (Taken _ : repeat_while(steps > 0)) {
    recompute_addresses();
    const Tile total = fragment("total", f32, {Block::kRows, width});
    refill();
    clear(total);
    for ([[maybe_unused]] const Expr& step : serial(let("own", steps))) {
      const Expr slot = block.ring.acquire(next.now());
      rescale(block, slot, total);
      gemm(block.weights(slot), block.slots.at(slot, all, Slice{0, width}), total, {.async = true});
      refill();
    }
    const Expr slot = block.ring.acquire(next.now());
    steps = block.steps(slot);
    store_result(block, slot, total);
  }
  wait_for_copies();
}

}  // namespace

StagedBlock::StagedBlock(const LatentOperands& operands, const LatentSchedule& schedule,
                         const Expr& block)
    : o(operands),
      schedule(schedule),
      team(let("team", trunc_div(block, schedule.members))),
      in_band(let("in_band", (block - team * schedule.members) * kRows)),
      slots(shared_by_hand("slots", o.form.type(), {kSlots, kRows, o.form.value_dim + kStep})),
      notes(shared_by_hand("notes", i32, {kSlots + 1, int{kNotes}})),
      factors(shared_by_hand("factors", f32, {kSlots, kRows})),
      ring(kSlots, kSummers, kWarpgroupSize),
      has_first_columns(barriers("has_first_columns", kSlots, kSummers)) {}

Destination StagedBlock::destination(const Expr& slot) const {
  const auto note = [&](int which) { return shuffle(notes(slot, which), 0); };
  return {note(kList), note(kRow), o.form.is_split ? note(kPart) : -1, in_band};
}

bool StagedLatentRecipe::takes(const LatentForm& form) {
  const int tail = form.dim() - form.value_dim;
  return form.value_dim % 128 == 0 && form.value_dim <= 512 &&
         (tail == 0 || tail == Block::kPanel) && form.cache.grain == 16 &&
         form.extra_cache.value_or(form.cache).grain == 16;
}

Kernel StagedLatentRecipe::build() const {
  KernelBuilder kernel("latent_attention", {.fast_math = true, .implicit_barriers = false});
  const LatentOperands operands(kernel, form);
  const LatentSchedule schedule(kernel, operands);
  for (const Expr& index : grid({schedule.teams * schedule.members},
                                {.threads = Block::kSummers + kWarpgroupSize, .min_blocks = 1})) {
    const Block block(operands, schedule, index);
    allow_next_launch();
    wait_for_previous_launch();
    for (Taken _ : role({0, Block::kSummers, kOfSummers})) sum_values(block);
    for (Taken _ : role({Block::kSummers, kWarpgroupSize, kOfScorer})) score_keys(block);
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
