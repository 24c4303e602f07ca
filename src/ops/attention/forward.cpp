#include "ops/attention/forward.h"

#include <numbers>

#include "ops/attention/merging.h"

namespace tilewright::ops {

ForwardOperands::ForwardOperands(KernelBuilder& kernel, const ForwardForm& form)
    : AttentionOperands(kernel, form),
      fold_(form.fold),
      is_split_(form.is_split),
      has_descales_(form.has_descales),
      descales_{Scales(kernel, "q_descale", f32), Scales(kernel, "k_descale", f32),
                Scales(kernel, "v_descale", f32)},
      splits_(kernel.scalar("splits", i32)),
      out_(kernel.input("out", is_split_ ? f32 : form.out,
                        {kernel.dynamic("out_batch"), q.shape()[1], q.shape()[2], form.value_dim})),
      sums_(kernel.input("sums", f32,
                         {out_.shape()[0], q.shape()[1], q.shape()[2], is_split_ ? 2 : 1})) {
  if (!is_split_) splits_ = 1;
}

Expr ForwardOperands::descale(size_t which, const Expr& sequence, const Expr& head) const {
  if (!has_descales_.at(which)) return 1.0;
  return checked_descale(descales_.at(which)(clamp(sequence, 0, sequences - 1), head));
}

std::pair<AttentionJob, KeySource> ForwardOperands::job(const Expr& item, int rows, int keys,
                                                        int alignment) const {
  const auto [own, split] = assign(item, Queries, rows, fold_, splits_);
  const Sequence& sequence = own.sequence;
  const Expr key_head = let("key_head", trunc_div(own.head, group));
  AttentionJob job{.queries = sequence.queries,
                   .head = own.head,
                   .row = own.tile * rows,
                   .split = split,
                   .diagonal = sequence.diagonal(),
                   .end = sequence.keys.count};
  job.origin = let("origin", max(first_key(job, 0), 0) / alignment * alignment);
  job.end = let("end", max(end_of_keys(job, rows - 1), job.origin));
  if (is_split_) {
    const Expr steps = let("steps", ceil_div(job.end - job.origin, keys));
    const auto bound = [&](const Expr& n) {
      return job.origin + trunc_div(steps * n, splits_) * keys;
    };
    job.end = let("end", min(job.end, bound(split + 1)));
    job.origin = let("origin", bound(split));
  }
  const Expr of_q = descale(0, sequence.number, key_head);
  job.gain = let("gain", scale * of_q * descale(1, sequence.number, key_head));
  job.value_gain = descale(2, sequence.number, key_head);
  return {job, {sequence.keys, key_head}};
}

Expr ForwardOperands::query(const AttentionJob& job, const Expr& i, const Expr& d) const {
  const Expr row = job.row + i;
  return select(has_row(job, i),
                q(job.queries.batch, job.queries.first + row / fold_, job.head + row % fold_, d),
                cast(form.q, 0));
}

void ForwardOperands::write(const AttentionJob& job, const std::vector<Tile>& totals,
                            const Tile& top, const Tile& sum, bool by_tma) const {
  const Expr& rows = top.shape()[0];
  const Expr batch = let("batch", job.split * q.shape()[0] + job.queries.batch);
  const auto head = [&](const Expr& i) { return job.head + (job.row + i) % fold_; };
  const auto at = [&](const Tensor& tensor, const Expr& i, const Expr& column) {
    return tensor(batch, job.queries.first + (job.row + i) / fold_, head(i), column);
  };
  const Tile factor = fragment("factor", f32, {rows});
  for (const Expr& i : parallel(rows)) {
    const auto own_sink = form.sinks ? std::optional(sink(head(i))) : std::nullopt;
    factor(i) = job.value_gain * (is_split_ ? 1.0 : normaliser(top(i), sum(i), own_sink));
  }

  Expr left = 0;
  for (const Tile& total : totals) {
    const Expr& width = total.shape()[1];
    for (auto [i, d] : parallel(rows, width)) total(i, d) *= factor(i);
    // TMA leaves out what lies beyond the tensor, but not another sequence's rows.
    for (Taken _ : when(by_tma && (!form.packs_queries || has_row(job, rows - 1)))) {
      const Expr first = max(job.queries.first + job.row, 0);
      start_store(total, out_.at(max(batch, 0), Slice{first, first + rows}, max(job.head, 0),
                                 Slice{left, left + width}));
    }
    for (Taken _ : otherwise()) {
      for (auto [i, d] : parallel(rows, width)) {
        for (Taken _ : when(has_row(job, i))) at(out_, i, left + d) = total(i, d);
      }
    }
    left = left + width;
  }
  for (const Expr& i : parallel(rows)) {
    for (Taken _ : when(has_row(job, i))) {
      at(sums_, i, 0) = is_split_ ? top(i) : log_sum_exp(top(i), sum(i));
      if (is_split_) at(sums_, i, 1) = sum(i);
    }
  }
}

Kernel MergeRecipe::build() const {
  KernelBuilder kernel("merge_splits", {.fast_math = true});
  const Expr splits = kernel.dynamic("splits");
  const Expr rows = kernel.dynamic("rows");
  const Expr heads = kernel.scalar("heads", i32);
  const Tensor parts = kernel.input("parts", f32, {splits, rows, value_dim});
  const Tensor sums = kernel.input("sums", f32, {splits, rows, 2});
  const MaybeVector of_heads(kernel, "sinks", sinks, kernel.dynamic("sink_count"));
  const Tensor result = kernel.input("out", out, {rows, value_dim});
  const Tensor lse = kernel.input("lse", f32, {rows});

  launch_dependent(rows, 128, [&](const Expr& row) {
    std::optional<Expr> sink;
    if (sinks) sink = of_heads.value_or(trunc_mod(row, heads), 0) * std::numbers::log2e;
    merge(
        {splits, kMostSplits, value_dim, [&](const Expr& s) { return sums(s, row, 0); },
         [&](const Expr& s) { return sums(s, row, 1); },
         [&](const Expr& s, const Expr& d) { return parts(s, row, d); }},
        sink, [&](const Expr& d) { return result(row, d); }, lse(row));
  });
  return kernel.finish();
}

}  // namespace tilewright::ops
