#include "ops/attention/operands.h"

#include <cmath>
#include <numbers>

#include "ops/attention/merging.h"
#include "support/check.h"

namespace tilewright::ops {
namespace {

std::vector<Expr> declare_sizes(const KernelBuilder& kernel, const std::string& of) {
  return {kernel.dynamic(of + "_batch"), kernel.dynamic(of + "_rows"),
          kernel.dynamic(of + "_heads")};
}

Tensor declare_indices(KernelBuilder& kernel, const std::string& name) {
  return kernel.input(name, i32, {kernel.dynamic(name + "_count")});
}

Part rows_of(const Tensor& tensor, const Span& span, const Expr& head, const Expr& row,
             const Tile& like) {
  const Expr top = span.first + row;
  return tensor.at(span.batch, Slice{top, top + like.shape()[0]}, head, Slice{0, like.shape()[1]});
}

}  // namespace

Tensor declare_heads(KernelBuilder& kernel, const std::string& name, Type type,
                     const std::vector<Expr>& like, int columns) {
  const auto stride = [&](const char* axis) { return kernel.dynamic(name + axis, i64); };
  return kernel.input(name, type, {like[0], like[1], like[2], columns},
                      {stride("_by_batch"), stride("_by_row"), stride("_by_head"), 1});
}

Expr Packing::start(const Expr& sequence) const {
  return select(sequence > sequences_, rows_, clamp(starts_(sequence), 0, rows_));
}

Span Packing::span(const Expr& sequence) const {
  const Expr first = let("first", start(sequence));
  return {0, first, let("count", clamp(start(sequence + 1) - first, 0, kLongestSequence))};
}

std::pair<Expr, Expr> Packing::locate(const Expr& slot, int height, int fold) const {
  const auto first_slot = [&](const Expr& sequence) {
    return start(sequence) * fold / height + sequence + 1;
  };
  const Element low = var("low", i32, -1);
  const Element high = var("high", i32, sequences_);
  for (Taken _ : repeat_while(low < high)) {
    const Expr middle = let("middle", (low + high + 1) >> 1);
    for (Taken _ : when(first_slot(middle) <= slot)) low = middle;
    for (Taken _ : otherwise()) high = middle - 1;
  }
  const Expr sequence = let("sequence", low);
  return {sequence, let("tile", slot - first_slot(sequence))};
}

AttentionOperands::AttentionOperands(KernelBuilder& kernel, const AttentionForm& form)
    : form(form),
      q(declare_heads(kernel, "q", form.q, declare_sizes(kernel, "q"), form.dim)),
      k(declare_heads(kernel, "k", form.kv, declare_sizes(kernel, "k"), form.dim)),
      v(declare_heads(kernel, "v", form.kv, k.shape(), form.value_dim)),
      sequences(kernel.scalar("sequences", i32)),
      page_table(kernel, "page_table"),
      behind(kernel.scalar("behind", i32)),
      ahead(kernel.scalar("ahead", i32)),
      scale(kernel.scalar("scale", f32)),
      cap(kernel.scalar("cap", f32)),
      group(kernel.scalar("group", i32)),
      packed_queries_(declare_indices(kernel, "query_starts"), sequences, q.shape()[1]),
      packed_keys_(declare_indices(kernel, "key_starts"), sequences, k.shape()[1]),
      key_lengths_(declare_indices(kernel, "key_lengths")),
      sinks_(kernel, "sinks", form.sinks, q.shape()[2]),
      lines_(kernel.scalar("lines", i32)),
      tiles_(kernel.scalar("tiles", i32)),
      section_(kernel.scalar("section", i32)) {}

Span AttentionOperands::room_for_keys(const Expr& sequence) const {
  if (form.packs_keys) return packed_keys_.span(sequence);
  return {sequence, 0, form.page > 0 ? page_table.columns() * form.page : k.shape()[1]};
}

Sequence AttentionOperands::sequence(const Expr& number) const {
  Sequence found{number, {number, 0, q.shape()[1]}, room_for_keys(number)};
  if (form.packs_queries) found.queries = packed_queries_.span(number);
  if (form.has_lengths)
    found.keys.count = let("keys", clamp(key_lengths_(number), 0, found.keys.count));
  return found;
}

std::pair<Assignment, Expr> AttentionOperands::assign(const Expr& item, Side side, int height,
                                                      int fold, const Expr& copies) const {
  const Expr first_line = let("first_line", trunc_div(item, section_ * tiles_) * section_);
  const Expr width = let("width", min(section_, lines_ - first_line));
  const Expr within = let("within", item - first_line * tiles_);
  const Expr rank = let("rank", trunc_div(within, width));
  const Expr line = let("line", first_line + within - rank * width);
  const Expr place = let("place", side == Queries ? tiles_ - 1 - rank : rank);
  const Expr heads = side == Queries ? q.shape()[2] / fold : k.shape()[2];

  Expr tile = let("tile", trunc_div(place, copies));
  const Expr copy = let("copy", place - tile * copies);
  Expr number = let("sequence", trunc_div(line, heads));
  const Expr head = let("head", (line - number * heads) * fold);
  if (side == Queries ? form.packs_queries : form.packs_keys) {
    std::tie(number, tile) =
        (side == Queries ? packed_queries_ : packed_keys_).locate(tile, height, fold);
  }
  Sequence found = sequence(number);
  // Rows that belong to no sequence meet nothing.
  Span& other = side == Queries ? found.keys : found.queries;
  if (form.packs_queries)
    other.count = let("others", select(number >= 0 && number < sequences, other.count, 0));
  if (!form.packs_queries) assume(number >= 0);
  assume(tile >= 0 && head >= 0 && copy >= 0);
  return {{found, head, tile}, copy};
}

Expr AttentionOperands::squashed(const Expr& product, const Expr& gain) const {
  if (!form.is_capped) return product;
  // The hardware's own tanh is too coarse for a logit, and the exponential's form cancels near
  // zero.
  const Expr x = let("x", product * (gain / cap));
  const Expr square = x * x;
  const Expr series = let("series", fma(x * square, fma(square, 2.0 / 15, -1.0 / 3), x));
  const Expr quotient = let("quotient", 1.0 - 2.0 / (exp2(x * (2 * std::numbers::log2e)) + 1.0));
  return select(abs(x) < 0.125, series, quotient);
}

Expr AttentionOperands::slope(const Expr& gain) const {
  return slope_for(form.is_capped ? cap : gain);
}

Expr AttentionOperands::sink(const Expr& head) const {
  return sinks_.value_or(head, -HUGE_VAL) * std::numbers::log2e;
}

void AttentionOperands::load(const Tensor& from, const Span& span, const Expr& head,
                             const Expr& row, const Slice& used, const Tile& to) const {
  if (!form.is_ragged()) return copy(rows_of(from, span, head, row, to), to);
  for (auto [i, d] : parallel(to.shape()[0], to.shape()[1])) {
    to(i, d) = select(row + i >= used.low && row + i < used.high,
                      cast(to.type(), from(span.batch, span.first + row + i, head, d)),
                      cast(to.type(), 0));
  }
}

void AttentionOperands::store(const Tile& from, const Tensor& to, const Span& span,
                              const Expr& head, const Expr& row) const {
  if (!form.packs_queries) return copy(from, rows_of(to, span, head, row, from));
  for (auto [i, d] : parallel(from.shape()[0], from.shape()[1])) {
    for (Taken _ : when(row + i < span.count))
      to(span.batch, span.first + row + i, head, d) = from(i, d);
  }
}

}  // namespace tilewright::ops
