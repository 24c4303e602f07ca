#include "ops/attention/softmax.h"
#include "ops/latent/kernels.h"

namespace tilewright::ops {
namespace {

/// One tile's job, for the result's columns from `left` on.
void attend(const LatentOperands& o, const LatentJob& job, const Expr& in_band, LatentTiling tiling,
            const Expr& left, int columns) {
  const int rows = tiling.rows;
  const int keys = tiling.keys;
  const Line& line = job.line;
  const Destination to{line.list, line.row + in_band, job.part, in_band};
  const LatentTile q("q_tile", o.form, rows, o.form.type());
  const LatentTile kv("kv_tile", o.form, keys, o.form.type());
  const Tile is_valid = shared("is_valid", i32, {keys});
  const PlainSoftmax softmax(rows, keys, o.slope());
  const Tile weights = shared("weights", o.form.type(), {rows, keys});
  const Tile total = fragment("total", f32, {rows, columns});

  q.gather(o.q, [&](const Expr& i) { return o.query(to.list, to.row + i); });
  clear(total);
  for (const Expr& first : serial(job.first, job.end, keys)) {
    o.with_cache(line, first / kStep * kStep, [&](const Cache& cache) {
      kv.gather(cache, [&](const Expr& j) {
        Cache::Row row = o.locate(cache, line, first + j, let("entry", o.entry(line, first + j)));
        is_valid(j) = row.is_valid;
        return row;
      });
    });
    q.multiply(kv, softmax.scores);
    for (auto [i, j] : parallel(rows, keys)) {
      Expr is_seen = is_valid(j) != 0;
      if (!o.form.is_sparse) is_seen = is_seen & (j * o.heads <= o.lead(line, first) + to.row + i);
      softmax.scores(i, j) = select(is_seen, softmax.scores(i, j), -infinity(f32));
    }
    softmax.weigh(weights, total);
    gemm(weights, kv.values().at(all, Slice{left, left + columns}), total);
  }

  const Tile& top = softmax.finish();
  const Tile factor = fragment("factor", f32, {rows});
  for (const Expr& i : parallel(rows)) {
    for (Taken _ : when(left == 0)) o.record(to, i, top(i), softmax.sum(i));
    factor(i) = o.factor(to, i, top(i), softmax.sum(i));
  }
  for (auto [i, d] : parallel(rows, columns)) total(i, d) *= factor(i);
  o.deliver(
      to, [&] { copy(total, o.out(to.list, to.row, left)); },
      [&] { copy(total, o.parts(to.part, in_band, left)); });
}

}  // namespace

Kernel PlainLatentRecipe::build() const {
  KernelBuilder kernel("latent_attention", {.fast_math = true});
  const LatentOperands o(kernel, form);
  const LatentSchedule schedule(kernel, o);
  const int width = LatentTile::padded(form.value_dim);
  int runs = 1;
  while (width / runs > most_columns) runs *= 2;

  for (const Expr& block : grid({schedule.teams * schedule.members * runs}, {.threads = 256})) {
    const Expr team = let("team", trunc_div(block / runs, schedule.members));
    const Expr in_band = let("in_band", (block / runs - team * schedule.members) * tiling.rows);
    const Element line = var("line", i32, schedule.first_line(team));
    for (Taken _ : repeat_while(schedule.has(team, line))) {
      attend(o, schedule.job(team, let("own", line)), in_band, tiling,
             block % runs * (width / runs), width / runs);
      line = schedule.next_line(line);
    }
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
