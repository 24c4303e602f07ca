#include "ops/attention/softmax.h"
#include "ops/latent/staged.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

using Block = StagedBlock;

constexpr int kRows = Block::kRows;
/// The columns of `q` that fit the registers beside the scores. The rest stay in shared memory.
constexpr int kMostHeld = 496;
/// A peak stays until a weight would exceed 2 to this, so the sums are seldom rescaled.
constexpr double kHeadroom = 8;

class Scorer {
 public:
  explicit Scorer(const StagedBlock& block)
      : block_(block),
        o_(block.o),
        turn_(Block::kSlots),
        held_(std::min(o_.form.dim(), kMostHeld)),
        slope_(o_.slope()),
        q_(fragment("q_held", o_.form.type(), {kRows, held_})),
        scores_(fragment("scores", f32, {kRows, kStep})),
        peak_(fragment("peak", f32, {kRows})),
        parts_(of_lanes("parts", kRows)),
        sums_(of_lanes("sums", kRows)) {
    if (o_.form.dim() > held_)
      rest_ = shared_by_hand("q_rest", o_.form.type(), {kRows, o_.form.dim() - held_});
  }

  void run() const {
    reset();
    for (Taken _ : repeat_while(true)) {
      recompute_addresses();
      const Expr slot = turn_.slot();
      wait(block_.has_first_columns(slot), turn_.now() / Block::kSlots);
      block_.ring.wait(turn_.now());
      const Expr steps = block_.steps(slot);
      conclude(slot);
      for (Taken _ : when(steps == 0)) {
        block_.ring.release(slot);
        break_loop();
      }
      take_queries(slot);
      for ([[maybe_unused]] const Expr& step : serial(steps)) score();
      block_.ring.release(turn_.slot());
      turn_.advance();
    }
  }

 private:
  void reset() const {
    fill(peak_, min_value(f32));
    clear(sums_);
  }
  static void sync() { sync_threads(Block::kOfScorer, kWarpgroupSize); }

  /// The job before.
  void conclude(const Expr& slot) const {
    const Destination to = block_.destination(slot);
    const Tile sum = fragment("sum", f32, {kRows});
    reduce_sum(sums_, sum);
    for (const Expr& i : parallel(kRows)) {
      const Expr top = let("top", peak_(i) * slope_);
      for (Taken _ : when(to.list >= 0)) o_.record(to, i, top, sum(i));
      block_.factors(slot, i) = o_.factor(to, i, top, sum(i));
    }
    reset();
  }

  void take_queries(const Expr& slot) const {
    if (rest_) {
      sync();
      for (int left = held_; left < o_.form.dim(); left += 16)
        copy(block_.slots.at(slot, all, Slice{left, left + 16}), (*rest_)(0, left - held_));
      fence_proxy();
      sync();
    }
    copy(block_.slots.at(slot, all, Slice{0, held_}), q_);
  }

  /// The slot before is released only once these products have started, so that the tensor cores
  /// take them first, and the softmax runs beside the summers' product. But summers that widen
  /// have no time to wait.
  void score() const {
    const Expr before = turn_.slot();
    turn_.advance();
    const Expr slot = turn_.slot();
    const Expr now = turn_.now();
    const auto multiply = [&](const Part& q, int first, int end) {
      gemm(q, block_.slots.at(slot, all, Slice{first, end}), scores_,
           {.transpose_b = true, .clear = first == 0, .async = true});
    };
    const int half = block_.first_columns();
    if (block_.widens()) block_.ring.release(before);
    wait(block_.has_first_columns(slot), now / Block::kSlots);
    fence_proxy();
    multiply(q_.at(all, Slice{0, half}), 0, half);
    block_.ring.wait(now);
    fence_proxy();
    multiply(q_.at(all, Slice{half, held_}), half, held_);
    if (rest_) multiply(*rest_, held_, o_.form.dim());
    if (!block_.widens()) block_.ring.release(before);
    wait_for_gemms();
    mask(slot);
    weigh(slot);
  }

  void mask(const Expr& slot) const {
    const std::array valid{let("valid", block_.notes(slot, Block::kValid)),
                           let("valid", block_.notes(slot, Block::kValid + 1))};
    const Expr lead = o_.form.is_sparse ? Expr() : let("lead", block_.notes(slot, Block::kLead));
    Expr hides = (valid[0] & valid[1]) != -1;
    if (lead.defined()) hides = hides | (lead < (kStep - 1) * o_.heads);
    for (Taken _ : when(hides)) {
      for (int word = 0; word < 2; ++word) {
        // From the thread's first column on, so that it tests constant bits.
        const Tile seen = of_lanes("seen", kRows, u32);
        for (auto [i, lane] : parallel(kRows, 4)) {
          Expr bits = cast(u32, valid.at(word));
          if (lead.defined()) {
            const Expr count = trunc_div(lead + i + o_.heads, o_.heads) - 32 * word;
            bits = bits & cast(u32, (cast(u64, 1) << cast(u64, clamp(count, 0, 32))) - 1);
          }
          seen(i, lane) = bits >> cast(u32, 2 * lane);
        }
        for (auto [i, j] : parallel(kRows, kStep)) {
          const Expr bit = seen(i, j % 8 / 2) >> cast(u32, j % 32 / 8 * 8 + j % 2) & 1;
          for (Taken _ : when(j / 32 == word))
            scores_(i, j) = select(bit != 0, scores_(i, j), -infinity(f32));
        }
      }
    }
  }

  void weigh(const Expr& slot) const {
    const Tile decay = fragment("decay", f32, {kRows});
    reduce_in_lanes(scores_, parts_, max);
    fill(decay, 1.0);
    const auto is_high = [&](const Expr& i, const Expr& lane) {
      return (parts_(i, lane) - peak_(i)) * slope_ > kHeadroom;
    };
    for (Taken _ : when(in_any_lane(kRows, is_high))) {
      copy(peak_, decay);
      reduce_max(parts_, peak_, {.clear = false});
      for (const Expr& i : parallel(kRows)) decay(i) = exp2((decay(i) - peak_(i)) * slope_);
      for (auto [i, lane] : parallel(kRows, 4)) sums_(i, lane) *= decay(i);
    }
    copy(decay, block_.factors.at(slot, all));
    if (o_.form.dim() > o_.form.value_dim) sync();  // No warp still reads the keys' last columns.
    for (auto [i, j] : parallel(kRows, kStep))
      scores_(i, j) = exp2((scores_(i, j) - peak_(i)) * slope_);
    copy(scores_, block_.weights(slot));
    fence_proxy();
    reduce_in_lanes(scores_, parts_, [](const Expr& a, const Expr& b) { return a + b; });
    for (auto [i, lane] : parallel(kRows, 4)) sums_(i, lane) += parts_(i, lane);
  }

  const StagedBlock& block_;
  const LatentOperands& o_;
  Turn turn_;
  int held_;
  Expr slope_;
  Tile q_, scores_, peak_, parts_, sums_;
  std::optional<Tile> rest_;
};

}  // namespace

void score_keys(const StagedBlock& block) { Scorer(block).run(); }

}  // namespace tilewright::ops
