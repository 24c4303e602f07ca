#include "ops/attention/ring.h"
#include "ops/attention/softmax.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

/// The first two are the warpgroups' turns at the tensor cores.
enum NamedBarrier : uint8_t { kFirstTurn = 1, kMended = 3 };

/// What a job keeps in registers.
struct Course {
  const AttentionJob& job;
  Expr steps;
  Expr first_whole, end_of_whole;  ///< The steps whose keys every row sees.
};

class Consumer {
 public:
  explicit Consumer(const AttentionBlock& block)
      : block_(block),
        o_(block.o),
        rows_(block.rows),
        keys_(block.keys()),
        next_queries_(block.queries.stages()),
        next_keys_(block.ready_keys.stages()),
        next_values_(block.ready_values.stages()),
        softmax_(rows_, keys_, block.form.q),
        owed_(fragment("owed", f32, {rows_})),
        warpgroup_(shuffle(thread_index() / kWarpgroupSize, 0)) {
    const int count = overlaps() ? 1 : 2;
    const int width = block.value_width() / count;
    for (int i = 0; i < count; ++i) totals_.push_back(fragment("total", f32, {rows_, width}));
    if (block.is_fp8()) part_ = fragment("part", f32, {rows_, width});
  }

  void run() const {
    for (Taken _ : when(takes_turns() && warpgroup_ == 1)) pass_turn();
    block_.for_each_job([&](const AttentionJob& job, const Expr& steps) { attend(job, steps); });
    for (Taken _ : when(takes_turns() && warpgroup_ == 0)) await_turn();
  }

 private:
  /// Whether a step's scores are multiplied with the values of the step before, and the softmax
  /// starts under the latter. Wide sums in FP8 leave no registers for that.
  bool overlaps() const { return !block_.is_fp8() || block_.value_width() <= 128; }
  /// One warpgroup multiplies while the other is at its softmax. That pays if both take about as
  /// long.
  bool takes_turns() const { return rows_ > 64 && !block_.is_fp8() && block_.value_width() <= 128; }
  /// Whether the next step's tiles are awaited while the tensor cores work. That takes more stages.
  bool looks_ahead() const { return rows_ > 64 && overlaps() && block_.ready_values.stages() > 2; }
  void await_turn() const { sync_threads(kFirstTurn + warpgroup_, block_.consumers()); }
  void pass_turn() const { arrive(kFirstTurn + 1 - warpgroup_, block_.consumers()); }

  void attend(const AttentionJob& job, const Expr& steps) const {
    const Course course{job, steps,
                        shuffle(ceil_div(o_.first_key(job, rows_ - 1) - job.origin, keys_), 0),
                        shuffle((o_.end_of_keys(job, 0) - job.origin) / keys_, 0)};
    softmax_.reset(o_.slope(job.gain));
    for (const Tile& total : totals_) clear(total);
    block_.queries.ring.wait(next_queries_.now());
    if (overlaps()) {
      multiply(course, 0, {});
      weigh(course, 0);
      for (const Expr& step : serial(1, steps, 1)) {
        multiply(course, step, step - 1);
        weigh_beside_values(course, step);
      }
      release_queries();
      multiply(course, {}, steps - 1);
      finish_values();
    } else {
      for (const Expr& step : serial(steps)) {
        multiply(course, step, {});
        weigh(course, step);
        multiply(course, {}, step);
        finish_values();
      }
      release_queries();
    }
    const auto [top, sum] = softmax_.totals();
    AttentionJob scaled = job;
    scaled.value_gain = job.value_gain * softmax_.unit();
    o_.write(scaled, totals_, top, sum, block_.stores_by_tma());
  }

  void release_queries() const {
    block_.queries.ring.release(next_queries_.now());
    next_queries_.advance();
  }

  /// Starts one step's scores and another's product with the values. Either may be left out.
  void multiply(const Course& course, const Expr& of_keys, const Expr& of_values) const {
    const Channel& keys = block_.ready_keys;
    const Ring& values = block_.ready_values.ring;
    if (!looks_ahead() || !of_values.defined()) {
      if (of_keys.defined()) keys.ring.wait(next_keys_.now());
      if (of_values.defined()) values.wait(next_values_.now());
    }
    if (of_values.defined() && block_.form.is_ragged()) mend_values(course, of_values);
    if (takes_turns()) await_turn();
    if (of_keys.defined()) {
      gemm(block_.queries.tiles.at(next_queries_.slot(), all, all),
           keys.tiles.at(next_keys_.slot(), all, all), softmax_.scores,
           {.transpose_b = true, .clear = true, .async = true});
    }
    if (of_values.defined()) start_values(0);
    if (takes_turns()) pass_turn();
    if (!looks_ahead() || !of_keys.defined()) return;
    for (Taken _ : when(of_keys + 1 < course.steps)) keys.ring.wait(next_keys_.next());
    values.wait(of_values.defined() ? next_values_.next() : next_values_.now());
  }

  /// A weight of zero would not hide a NaN among the values that lie outside the job.
  void mend_values(const Course& course, const Expr& step) const {
    const AttentionJob& job = course.job;
    const Expr slot = next_values_.slot();
    const Tile& tiles = block_.ready_values.tiles;
    for (Taken _ : when(step == 0 || step == course.steps - 1)) {
      const Expr first = let("first", job.origin + step * keys_);
      const Expr low = shuffle(o_.first_key(job, 0) - first, 0);
      const Expr high = shuffle(job.end - first, 0);
      for (Taken _ : when(low > 0 || high < keys_)) {
        for (const Expr& top : serial(0, tiles.shape()[1], 16)) {
          for (auto [i, j] : parallel(16, tiles.shape()[2])) {
            const Expr key = block_.is_fp8() ? key_in_place(j) : top + i;
            for (Taken _ : when(key < low || key >= high)) tiles(slot, top + i, j) = 0;
          }
        }
        fence_proxy();
        sync_threads(kMended, block_.consumers());
      }
    }
  }

  void start_values(int which) const {
    const Tile& tiles = block_.ready_values.tiles;
    const Expr slot = next_values_.slot();
    if (!part_)
      return gemm(softmax_.weights, tiles.at(slot, all, all), totals_[0], {.async = true});
    const Expr& width = part_->shape()[1];
    gemm(softmax_.weights, tiles.at(slot, Slice{which * width, (which + 1) * width}, all), *part_,
         {.transpose_b = true, .clear = true, .async = true});
  }

  /// The tensor cores keep too few bits of a running sum in FP8, so each step's is added here.
  void finish_values() const {
    for (int which = 0; const Tile& total : totals_) {
      if (which++ > 0) start_values(which - 1);
      wait_for_gemms(0);
      if (which == std::ssize(totals_)) block_.ready_values.ring.release(next_values_.now());
      if (!part_) continue;
      for (auto [i, d] : parallel(rows_, total.shape()[1]))
        total(i, d) = fma(total(i, d), owed_(i), (*part_)(i, d));
    }
    next_values_.advance();
  }

  void finish_scores(const Course& course, const Expr& step, int pending) const {
    const AttentionJob& job = course.job;
    const Tile& scores = softmax_.scores;
    wait_for_gemms(pending);
    block_.ready_keys.ring.release(next_keys_.now());
    next_keys_.advance();
    if (block_.form.is_capped) {
      const Expr gain = let("gain", job.gain);
      for (auto [i, j] : parallel(rows_, keys_)) scores(i, j) = o_.squashed(scores(i, j), gain);
    }
    const auto mask = [&](const auto& bound, const auto& is_seen) {
      // Less its first column, so that a thread compares the bound with constants.
      const Tile own = fragment("bound", i32, {rows_, 4});
      for (auto [i, lane] : parallel(rows_, 4))
        own(i, lane) = bound(i) - job.origin - step * keys_ - 2 * lane;
      for (auto [i, j] : parallel(rows_, keys_)) {
        scores(i, j) =
            select(is_seen(j / 8 * 8 + j % 2, own(i, j % 8 / 2)), scores(i, j), -infinity(f32));
      }
    };
    for (Taken _ : when(step < course.first_whole))
      mask([&](const Expr& i) { return o_.first_key(job, i); }, std::greater_equal());
    for (Taken _ : when(step >= course.end_of_whole))
      mask([&](const Expr& i) { return o_.end_of_keys(job, i); }, std::less());
  }

  void weigh(const Course& course, const Expr& step) const {
    finish_scores(course, step, 0);
    softmax_.weigh();
    softmax_.accept();
    if (part_) copy(softmax_.decay, owed_);
  }

  void weigh_beside_values(const Course& course, const Expr& step) const {
    finish_scores(course, step, 1);
    if (!part_) return weigh_by_old_peaks();
    softmax_.follow();
    finish_values();
    softmax_.exponentiate(0, keys_);
    softmax_.round();
    softmax_.accept();
    copy(softmax_.decay, owed_);
  }

  /// In 16 bits, weights have room to outgrow their peak. So no maximum is taken, and the rare step
  /// in which that fails is weighed again.
  void weigh_by_old_peaks() const {
    // About as many as take the time of the product with the values.
    const int early = keys_ * (block_.value_width() > 64 ? 3 : 1) / 64 * 8;
    softmax_.exponentiate(0, early);
    // ptxas lifts a wait for gemms to the top of its basic block. This one passes and ends one.
    block_.ready_values.ring.wait(next_values_.now());
    finish_values();
    softmax_.exponentiate(early, keys_);
    softmax_.round();
    for (Taken _ : when(softmax_.overflows())) {
      softmax_.weigh();
      for (auto [i, d] : parallel(rows_, block_.value_width()))
        totals_[0](i, d) *= softmax_.decay(i);
    }
    softmax_.accept();
  }

  const AttentionBlock& block_;
  const ForwardOperands& o_;
  int rows_, keys_;
  Turn next_queries_, next_keys_, next_values_;
  RunningSoftmax softmax_;
  std::vector<Tile> totals_;
  std::optional<Tile> part_;  ///< In FP8, one step's product with the values,
  Tile owed_;                 ///< and what the totals must be multiplied by to meet it.
  Expr warpgroup_;
};

}  // namespace

void consume_jobs(const AttentionBlock& block) { Consumer(block).run(); }

}  // namespace tilewright::ops
