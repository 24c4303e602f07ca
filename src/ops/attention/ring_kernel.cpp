#include <numeric>

#include "ops/attention/ring.h"
#include "support/integers.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

constexpr int kWords = std::tuple_size_v<decltype(AttentionJob().fields())> + 1;

/// For the tiles, which leaves some for the barriers and the jobs.
constexpr int kSharedBytes = 224 << 10;
/// For each warp that stores by TMA.
constexpr int kStagedBytes = 4096;

/// The fewest that work, and then more while shared memory lasts.
AttentionBlock::Stages stages_for(const RingAttentionRecipe& r) {
  const int of_keys = r.keys() * r.width();
  const int of_values = r.keys() * r.value_width();
  const int rewritten = r.widens() ? 2 * (of_keys + of_values) : (r.is_fp8() ? of_values : 0);
  const int staged = r.stores_by_tma() ? r.consumers() / kWarpSize * kStagedBytes : 0;
  const auto fits = [&](const AttentionBlock::Stages& s) {
    return s.queries * r.rows * r.width() * r.form.q.bytes() + s.rewritten * rewritten + staged +
               (s.keys * of_keys + s.values * of_values) * r.form.kv.bytes() <=
           kSharedBytes;
  };
  AttentionBlock::Stages stages{1, 1, 1, 1};
  const auto grow = [&](int& count) {
    ++count;
    if (!fits(stages)) --count;
  };
  for (int* count : {&stages.rewritten, &stages.keys, &stages.values, &stages.queries})
    grow(*count);
  // For the consumers to look a step ahead.
  if (r.is_fp8() && r.rows > 64) {
    for (int* count : {&stages.rewritten, &stages.keys, &stages.values, &stages.keys}) grow(*count);
  }
  // With few rows, memory sets the pace.
  for (int more = 0; more < 6 && r.rows == 64; ++more) grow(stages.keys), grow(stages.values);
  return stages;
}

/// The rest are for the loader and the rewriters.
int consumer_registers(const RingAttentionRecipe& r) {
  if (r.rows == 64) return 248;
  if (r.widens()) return 216;
  return r.is_fp8() ? 232 : 240;
}

}  // namespace

/// Beside two consumers, there are registers for only the loader's warpgroup.
int RingAttentionRecipe::rewriters() const {
  if (form.kv.bits > 8) return 0;
  if (rows > 64) return kWarpgroupSize - kWarpSize;
  return (widens() ? 2 : 1) * kWarpgroupSize;
}

int RingAttentionRecipe::width() const { return static_cast<int>(round_up(form.dim, 64)); }
int RingAttentionRecipe::value_width() const {
  return static_cast<int>(round_up(form.value_dim, 64));
}

int RingAttentionRecipe::keys() const {
  if (is_fp8()) return 128;
  // Three warps must share a tile's rows evenly.
  if (widens() && rows > 64) return std::max(width(), value_width()) > 128 ? 48 : 96;
  if (widens() || value_width() > 128 || width() > 192) return 64;
  return width() > 128 ? 96 : 128;
}

int RingAttentionRecipe::box() const { return std::gcd(form.page, keys()); }

Channel::Channel(Tile slots, int writing_warps, int readers)
    : tiles(std::move(slots)), ring(stages(), writing_warps, readers) {}

void Channel::commit(const Expr& turn) const {
  sync_warp();
  for (Taken _ : when(thread_index() % kWarpSize == 0)) ring.commit(turn);
}

AttentionBlock::AttentionBlock(const RingAttentionRecipe& recipe, const ForwardOperands& operands,
                               Stages stages)
    : RingAttentionRecipe(recipe),
      o(operands),
      jobs(shared_by_hand("jobs", i32, {stages.queries + 1, kWords}), 1, consumers() + rewriters()),
      queries(shared_by_hand("q_tiles", form.q, {stages.queries, rows, width()}), 1, consumers()),
      loaded_keys(shared("k_tiles", form.kv, {stages.keys, keys(), width()}), 1,
                  widens() ? rewriters() : consumers()),
      loaded_values((is_fp8() ? shared : shared_by_hand)(
                        "v_tiles", form.kv, {stages.values, keys(), value_width()}, {}),
                    1, rewriters() > 0 ? rewriters() : consumers()),
      ready_keys(loaded_keys),
      ready_values(loaded_values) {
  const auto rewritten = [&](const char* name, int down, int across) {
    return Channel(shared_by_hand(name, form.q, {stages.rewritten, down, across}),
                   rewriters() / kWarpSize, consumers());
  };
  if (is_fp8()) ready_values = rewritten("v_transposed", value_width(), keys());
  if (!widens()) return;
  ready_keys = rewritten("k_widened", keys(), width());
  ready_values = rewritten("v_widened", keys(), value_width());
}

void AttentionBlock::post(const Expr& turn, AttentionJob job, const Expr& steps) const {
  const Expr slot = jobs.ring.acquire(turn);
  for (Taken _ : when(thread_index() % kWarpSize == 0)) {
    jobs.tiles(slot, 0) = steps;
    for (int word = 1; const Expr* field : job.fields()) {
      if (field->defined()) jobs.tiles(slot, word++) = reinterpret(i32, *field);
    }
  }
  jobs.commit(turn);
}

void AttentionBlock::for_each_job(
    const std::function<void(const AttentionJob&, const Expr&)>& action) const {
  const Turn next(jobs.stages());
  for (Taken _ : repeat_while(true)) {
    const Expr turn = next.now();
    const Expr slot = jobs.ring.wait(turn);
    const Expr steps = shuffle(jobs.tiles(slot, 0), 0);  // So that it is known to be uniform.
    for (Taken _ : when(steps == 0)) break_loop();
    AttentionJob job;
    for (int word = 1; Expr * field : job.fields()) *field = jobs.tiles(slot, word++);
    for (Expr* real : {&job.gain, &job.value_gain}) *real = reinterpret(f32, *real);
    action(job, steps);
    jobs.ring.release(turn);
    next.advance();
  }
}

Kernel RingAttentionRecipe::build() const {
  KernelBuilder kernel("attention", {.fast_math = true, .implicit_barriers = false});
  const ForwardOperands operands(kernel, form);
  const Tensor tickets = kernel.input("tickets", i32, {1});
  const Expr blocks = kernel.scalar("blocks", i32);
  const auto helpers = static_cast<int>(round_up(kWarpSize + rewriters(), kWarpgroupSize));
  const bool moves_registers = consumers() + helpers > 2 * kWarpgroupSize;
  const int of_consumers = consumer_registers(*this);
  const int threads = consumers() + helpers;
  const int of_helpers =
      (Gpu::registers(threads) * threads - of_consumers * consumers()) / helpers / 8 * 8;

  for (const Expr& index : grid({blocks}, {.threads = threads, .min_blocks = 1})) {
    const AttentionBlock block(*this, operands, stages_for(*this));
    allow_next_launch();
    wait_for_previous_launch();
    for (Taken _ : role({consumers(), helpers, moves_registers ? of_helpers : 0})) {
      for (Taken _ : role({consumers() + rewriters(), kWarpSize}))
        load_jobs(block, index, blocks, tickets);
      if (rewriters() > 0) rewrite_cache(block, consumers());
    }
    for (Taken _ : role({0, consumers(), moves_registers ? of_consumers : 0})) consume_jobs(block);
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
