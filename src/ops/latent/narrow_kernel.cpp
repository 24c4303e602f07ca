// Sparse attention of few heads on Hopper.
//
// wgmma multiplies 64 rows, but as few as 8 columns. So both products are transposed here: keys and
// then columns of the result take the rows. That leaves so little to multiply that the gather sets
// the pace. A block has one step of keys, and gathers while its neighbour computes.
#include "ops/latent/kernels.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

/// Its tiles have a column for each head.
class TransposedSoftmax {
 public:
  TransposedSoftmax(int heads, Expr slope)
      : scores(fragment("scores", f32, {kStep, heads})),
        heads_(heads),
        slope_(std::move(slope)),
        peak_(fragment("peak", f32, {heads})),
        sums_(fragment("sums", f32, {kStep, heads})) {
    fill(peak_, min_value(f32));
    clear(sums_);
  }

  /// Turns the scores into weights, and rescales the total to meet them.
  void weigh(const Tile& total) const {
    const Tile decay = fragment("decay", f32, {heads_});
    copy(peak_, decay);
    reduce_max(scores, peak_, {.axis = 0, .clear = false});
    for (const Expr& i : parallel(heads_)) decay(i) = exp2((decay(i) - peak_(i)) * slope_);
    for (auto [j, i] : parallel(kStep, heads_)) {
      scores(j, i) = exp2((scores(j, i) - peak_(i)) * slope_);
      sums_(j, i) = sums_(j, i) * decay(i) + scores(j, i);
    }
    for (auto [d, i] : parallel(total.shape()[0], heads_)) total(d, i) *= decay(i);
  }

  /// Records the sums, and gives what the total must be multiplied by.
  Tile finish(const LatentOperands& o, const Destination& to) const {
    const Tile sum = fragment("sum", f32, {heads_});
    Tile factor = shared("factor", f32, {heads_});
    reduce_sum(sums_, sum, {.axis = 0});
    for (const Expr& i : parallel(heads_)) {
      o.record(to, i, peak_(i) * slope_, sum(i));
      factor(i) = o.factor(to, i, peak_(i) * slope_, sum(i));
    }
    return factor;
  }

  Tile scores;

 private:
  int heads_;
  Expr slope_;
  Tile peak_, sums_;
};

void attend(const LatentOperands& o, const Line& line, int heads) {
  const int width = o.form.value_dim;
  const LatentTile q("q_tile", o.form, heads, o.form.type());
  const LatentTile kv("kv_tile", o.form, kStep, o.form.type());
  const Tile entries = fragment("entries", i32, {kStep});
  const Tile is_valid = shared("is_valid", i32, {kStep});
  const Tile weights = shared("weights", o.form.type(), {heads, kStep});
  const Tile total = fragment("total", f32, {width, heads});
  const TransposedSoftmax softmax(heads, o.slope());
  const auto look_up = [&](const Expr& first) {
    for (const Expr& j : parallel(kStep)) entries(j) = o.entry(line, first + j);
  };
  const auto locate = [&](const Expr& j) {
    Cache::Row row = o.locate(o.cache, line, j, entries(j));
    is_valid(j) = row.is_valid;
    return row;
  };

  look_up(0);
  q.gather(
      o.q, [&](const Expr& i) { return o.query(line.list, i); }, true);
  clear(total);
  for (const Expr& first : serial(0, line.count, kStep)) {
    kv.gather(o.cache, locate, true);
    look_up(first + kStep);
    wait_for_copies(), sync_threads();
    kv.multiply(q, softmax.scores);
    for (auto [j, i] : parallel(kStep, heads))
      softmax.scores(j, i) = select(is_valid(j) != 0, softmax.scores(j, i), -infinity(f32));
    softmax.weigh(total);
    for (auto [j, i] : parallel(kStep, heads)) weights(i, j) = softmax.scores(j, i);
    gemm(kv.values(), weights, total, {.transpose_a = true, .transpose_b = true});
  }
  wait_for_copies(), sync_threads();

  const Tile factor = softmax.finish(o, {line.list, 0, -1, 0});
  for (auto [d, i] : parallel(width, heads)) q.values()(i, d) = total(d, i) * factor(i);
  copy(q.values(), o.out(line.list, 0, 0));
}

}  // namespace

bool NarrowLatentRecipe::takes(const LatentForm& form, int64_t rows) {
  return StagedLatentRecipe::takes(form) && form.is_sparse && !form.is_split && !form.extra_cache &&
         form.cache.format.coded == 0 && rows <= kMostHeads;
}

Kernel NarrowLatentRecipe::build() const {
  KernelBuilder kernel("sparse_attention", {.fast_math = true});
  const LatentOperands o(kernel, form);
  const LatentSchedule schedule(kernel, o);
  for (const Expr& list : grid({o.lists}, {.threads = kWarpgroupSize, .min_blocks = 2}))
    attend(o, o.line(list), heads);
  return kernel.finish();
}

}  // namespace tilewright::ops
