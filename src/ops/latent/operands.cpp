#include "ops/latent/operands.h"

#include <numbers>

#include "ops/attention/merging.h"

namespace tilewright::ops {
namespace {

Tensor declare_lengths(KernelBuilder& kernel, const std::string& name) {
  return kernel.input(name, i32, {kernel.dynamic(name + "_count")});
}

Expr is_below(const Expr& number, const Expr& limit) {
  return cast(u32, number) < cast(u32, limit);
}

}  // namespace

LatentOperands::LatentOperands(KernelBuilder& kernel, const LatentForm& form)
    : form(form),
      lists(kernel.dynamic("lists")),
      rows(kernel.dynamic("rows")),
      out(kernel.input("out", form.type(), {lists, rows, form.value_dim})),
      lse(kernel.input("lse", f32, {lists, rows})),
      parts(kernel.input(
          "parts", f32,
          {kernel.dynamic("part_count"), kernel.dynamic("part_rows"), form.value_dim})),
      part_sums(kernel.input("part_sums", f32, {parts.shape()[0], parts.shape()[1], 2})),
      q(kernel, "q", {{form.dim()}, form.type(), 0, form.grain_of_q()}),
      cache(kernel, "kv", form.cache),
      extra_cache(kernel, "extra", form.extra_cache.value_or(form.cache)),
      heads(kernel.scalar("heads", i32)),
      queries(kernel.scalar("queries", i32)),
      groups(kernel.scalar("groups", i32)),
      scale(kernel.scalar("scale", f32)),
      bands(kernel.scalar("bands", i32)),
      band_rows(kernel.scalar("band_rows", i32)),
      ahead_(kernel.scalar("ahead", i32)),
      indices_(kernel, "indices"),
      extra_indices_(kernel, "extra_indices"),
      lengths_(declare_lengths(kernel, "lengths")),
      extra_lengths_(declare_lengths(kernel, "extra_lengths")),
      lists_per_length_(kernel.scalar("lists_per_length", i32)),
      lists_per_extra_length_(kernel.scalar("lists_per_extra_length", i32)),
      q_descale_(kernel.input("q_descale", f32, {1})),
      kv_descale_(kernel.input("kv_descale", f32, {1})),
      sinks_(kernel, "sinks", form.sinks, kernel.dynamic("sink_count")) {}

Line LatentOperands::line(const Expr& number) const {
  Line line{.list = let("list", trunc_div(number, bands)), .extra_count = 0};
  line.row = let("row", (number - line.list * bands) * band_rows);
  const auto used = [&](bool is_given, const Tensor& lengths, const Expr& each, const Expr& most) {
    return is_given ? let("count", clamp(lengths(trunc_div(line.list, each)), 0, most)) : most;
  };
  const int page = form.cache.page;
  if (!form.is_sparse) {
    const Expr length =
        used(form.has_lengths, lengths_, 1, page > 0 ? indices_.columns() * page : cache.rows);
    line.diagonal = let("diagonal", length - queries + ahead_);
    const Expr last_query = trunc_div(min(line.row + band_rows, rows) - 1, heads);
    line.count = let("count", clamp(line.diagonal + last_query + 1, 0, length));
    line.start = let("start", cache.start(line.list));
    return line;
  }
  line.count = used(form.has_lengths, lengths_, lists_per_length_, indices_.columns());
  if (form.extra_cache) {
    line.extra_count = used(form.has_extra_lengths, extra_lengths_, lists_per_extra_length_,
                            extra_indices_.columns());
  }
  if (page > 0) return line;
  const Expr token = let("token", trunc_div(line.list, groups));
  const Expr batch = let("batch", trunc_div(token, queries));
  line.batch = let("batch", min(batch, cache.pages - 1));
  line.group = let("group", line.list - token * groups);
  line.start = let("start", cache.start(line.batch, line.group));
  const Expr position = token - batch * queries + cache.rows - queries;
  line.limit = let("limit", clamp(position + ahead_ + 1, 0, cache.rows));
  return line;
}

Expr LatentOperands::entry(const Line& line, const Expr& key) const {
  Expr beyond = -1;
  if (form.extra_cache) {
    const Expr own = key - line.first_extra();
    beyond = select(is_below(own, line.extra_count), extra_indices_(line.list, own), -1);
  }
  const int page = form.is_sparse ? 1 : form.cache.page;
  const Expr own = page > 0 ? indices_(line.list, key / page) : 0;
  return select(key < line.count, own, beyond);
}

void LatentOperands::with_cache(const Line& line, const Expr& key,
                                const std::function<void(const Cache&)>& action) const {
  if (!form.extra_cache) return action(cache);
  for (Taken _ : when(key < line.count)) action(cache);
  for (Taken _ : otherwise()) action(extra_cache);
}

Cache::Row LatentOperands::locate(const Cache& from, const Line& line, const Expr& key,
                                  const Expr& entry) const {
  const int page = from.form.page;
  if (form.is_sparse)
    return page > 0 ? from.numbered_row(entry)
                    : from.row(is_below(entry, line.limit), line.start, entry);
  return page > 0 ? from.row(is_below(entry, from.pages), from.start(entry), key % page)
                  : from.row(entry == 0, line.start, key);
}

Cache::Row LatentOperands::query(const Expr& list, const Expr& row) const {
  return q.row(row < rows, 0, list * rows + row);
}

Expr LatentOperands::lead(const Line& line, const Expr& key) const {
  return clamp(line.diagonal - key, -queries, kStep * 4) * heads;
}

Expr LatentOperands::kv_descale() const {
  return form.has_kv_descale ? checked_descale(kv_descale_(0)) : 1.0;
}

Expr LatentOperands::slope() const {
  const Expr of_q = form.has_q_descale ? checked_descale(q_descale_(0)) : 1.0;
  return let("slope", slope_for(scale * of_q * kv_descale()));
}

std::optional<Expr> LatentOperands::sink(const Expr& list, const Expr& row) const {
  if (!form.sinks) return std::nullopt;
  return sinks_.value_or(trunc_mod(list * rows + row, heads), 0) * std::numbers::log2e;
}

void LatentOperands::deliver(const Destination& to, const std::function<void()>& final,
                             const std::function<void()>& partial) const {
  if (!form.is_split) return final();
  for (Taken _ : when(to.part < 0)) final();
  for (Taken _ : otherwise()) partial();
}

void LatentOperands::record(const Destination& to, const Expr& i, const Expr& top,
                            const Expr& sum) const {
  const auto in_part = [&] {
    part_sums(to.part, to.in_band + i, 0) = top;
    part_sums(to.part, to.in_band + i, 1) = sum;
  };
  deliver(
      to, [&] { lse(to.list, to.row + i) = log_sum_exp(top, sum); }, in_part);
}

Expr LatentOperands::factor(const Destination& to, const Expr& i, const Expr& top,
                            const Expr& sum) const {
  return kv_descale() * select(to.part < 0, normaliser(top, sum, sink(to.list, to.row + i)), 1.0);
}

}  // namespace tilewright::ops
