#include "ops/attention/forward.h"
#include "ops/attention/softmax.h"
#include "support/integers.h"

namespace tilewright::ops {

Kernel PlainAttentionRecipe::build() const {
  KernelBuilder kernel("attention", {.fast_math = true});
  const ForwardOperands o(kernel, form);
  const Type operand = form.q == f16 ? f16 : bf16;
  const auto dim = static_cast<int>(round_up(form.dim, 16));
  const auto value_dim = static_cast<int>(round_up(form.value_dim, 16));

  const auto load = [&](const Tensor& from, const KeySource& source, const Expr& first,
                        const Expr& end, const Tile& to) {
    if (form.page == 0) return o.load(from, source.span, source.head, first, {0, end}, to);
    for (auto [j, d] : parallel(keys, to.shape()[1])) {
      const Expr key = first + j;
      const Expr page = o.page_table(source.span.batch, key / form.page);
      to(j, d) = select(key < end, cast(operand, from(page, key % form.page, source.head, d)),
                        cast(operand, 0));
    }
  };
  const auto attend = [&](const AttentionJob& job, const KeySource& source) {
    const Tile q = shared("q_tile", operand, {rows, dim});
    const Tile k = shared("k_tile", operand, {keys, dim});
    const Tile v = shared("v_tile", operand, {keys, value_dim});
    const Tile weights = fragment("weights", operand, {rows, keys});
    const Tile total = fragment("total", f32, {rows, value_dim});
    const PlainSoftmax softmax(rows, keys, let("slope", o.slope(job.gain)));
    const Tile& scores = softmax.scores;

    for (auto [i, d] : parallel(rows, dim)) q(i, d) = o.query(job, i, d);
    clear(total);
    for (const Expr& step : pipelined(ceil_div(job.end - job.origin, keys), {stages})) {
      const Expr first = job.origin + step * keys;
      load(o.k, source, first, job.end, k);
      gemm(q, k, scores, {.transpose_b = true, .clear = true});
      if (form.is_capped) {
        for (auto [i, j] : parallel(rows, keys)) scores(i, j) = o.squashed(scores(i, j), job.gain);
      }
      for (Taken _ :
           when(first < o.first_key(job, rows - 1) || first + keys > o.end_of_keys(job, 0))) {
        for (auto [i, j] : parallel(rows, keys)) {
          const Expr is_seen =
              first + j >= o.first_key(job, i) && first + j < o.end_of_keys(job, i);
          scores(i, j) = select(is_seen, scores(i, j), -infinity(f32));
        }
      }
      softmax.weigh(weights, total);
      load(o.v, source, first, job.end, v);
      gemm(weights, v, total);
    }
    o.write(job, {total}, softmax.finish(), softmax.sum, false);
  };
  for (const Expr& item : grid({o.items()}, {.threads = std::max(2 * rows, 32)})) {
    const auto [job, source] = o.job(item, rows, keys);
    for (Taken _ : when(!form.packs_queries || o.has_row(job, 0))) attend(job, source);
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
