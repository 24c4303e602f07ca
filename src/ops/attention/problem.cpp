#include "ops/attention/problem.h"

#include <fmt/format.h>

#include <cmath>

#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

/// What a section's lines may read, of an L2 cache that holds two copies of it.
constexpr int64_t kSectionBytes = 16 << 20;

}  // namespace

double checked_scale(const Call& call, std::optional<double> given, int64_t dim) {
  const double scale = given.value_or(1 / std::sqrt(dim));
  if (!(scale >= 0 && scale <= 1e38))
    call.refuse(format("`scale` must be from 0 to 1e38, but is {}", scale));
  return scale;
}

AttentionProblem::AttentionProblem(Call& call, const TensorView& given_q, const TensorView& given_k,
                                   const TensorView& given_v, const AttentionOptions& options,
                                   std::span<const Type> types, int widest) {
  form.packs_queries = options.query_starts.has_value();
  form.packs_keys = options.key_starts.has_value();
  form.has_lengths = options.key_lengths.has_value();
  if (form.packs_keys && (!form.packs_queries || options.page_table))
    call.refuse("`key_starts` needs `query_starts`, and no `page_table`");
  if (options.page_table && !form.has_lengths) call.refuse("`page_table` needs `key_lengths`");
  const auto expect_heads = [&](const char* name, const TensorView& tensor, bool is_packed,
                                const char* starts) {
    expect_rank(call, name, tensor, is_packed ? 3 : 4,
                format("{} x heads x columns {} `{}`", is_packed ? "rows" : "batch x rows",
                       is_packed ? "with" : "without", starts));
  };
  expect_heads("q", given_q, form.packs_queries, "query_starts");
  if (options.page_table) expect_rank(call, "k", given_k, 4, "pages x rows x heads x columns");
  expect_heads("k", given_k, form.packs_keys, "key_starts");
  expect_heads("v", given_v, form.packs_keys, "key_starts");

  q = as_heads(call, "q", given_q, types);
  const bool may_be_fp8 = std::ranges::find(types, e4m3) != types.end() && q.type != e4m3;
  k = as_heads(call, "k", given_k, may_be_fp8 ? std::vector{q.type, e4m3} : std::vector{q.type});
  v = as_heads(call, "v", given_v, std::array{k.type});
  call.expect_shape("k", given_k, with_columns(given_k, q.shape[3]), "with the columns of `q`");
  call.expect_shape("v", given_v, with_columns(given_k, v.shape[3]),
                    "with the rows and heads of `k`");
  call.expect_within("q.shape[-1]", q.shape[3], 1, widest);
  call.expect_within("v.shape[-1]", v.shape[3], 1, widest);
  if (key_heads() == 0 || heads() % key_heads() != 0)
    call.refuse(
        format("the {} heads of `q` must be a multiple of the {} of `k`", heads(), key_heads()));
  form.q = q.type, form.kv = k.type;
  form.dim = static_cast<int>(q.shape[3]), form.value_dim = static_cast<int>(v.shape[3]);
  find_sequences(call, options);

  sinks = call.vector("sinks", options.sinks, heads());
  form.sinks = sinks.maybe_type();
  if (options.window) {
    call.expect_within("window", *options.window, 1, INT64_MAX);
    behind_ = ahead_ = std::min(*options.window - 1, kLongestSequence);
  }
  if (options.causal) ahead_ = 0;
  scale_ = checked_scale(call, options.scale, form.dim);
  form.is_capped = options.softcap.has_value();
  cap_ = options.softcap.value_or(1);
  if (!(cap_ >= 1e-18 && cap_ <= 1e18))
    call.refuse(format("`softcap` must be from 1e-18 to 1e18, but is {}", cap_));
}

void AttentionProblem::find_sequences(Call& call, const AttentionOptions& options) {
  sequences = q.shape[0];
  if (options.query_starts) {
    expect_rank(call, "query_starts", *options.query_starts, 1, "a vector");
    query_starts_ = as_indices(call, "query_starts", *options.query_starts).flat();
    sequences = query_starts_.shape[0] - 1;
    if (sequences < 0)
      call.refuse("`query_starts` needs one more element than there are sequences");
  }
  if (options.key_starts) {
    call.expect_shape("key_starts", *options.key_starts, {sequences + 1}, "like `query_starts`");
    key_starts_ = as_indices(call, "key_starts", *options.key_starts).flat();
  }
  if (options.key_lengths) {
    call.expect_shape("key_lengths", *options.key_lengths, {sequences}, "one for each sequence");
    key_lengths_ = as_indices(call, "key_lengths", *options.key_lengths).flat();
  }
  if (options.page_table) {
    page_table_ = as_page_table(call, *options.page_table, sequences);
    call.expect_within("k.shape[1]", k.shape[1], 1, kLongestSequence);
    form.page = static_cast<int>(k.shape[1]);
  } else if (!form.packs_keys && k.shape[0] != sequences) {
    call.refuse(format("`k` has {} sequences, but `q` has {}", k.shape[0], sequences));
  }
  if (std::max({q.shape[1], k.shape[1], keys()}) > kLongestSequence)
    call.refuse(format("a sequence may have {} rows at most", kLongestSequence));
}

int64_t AttentionProblem::queries() const {
  return form.packs_queries ? pieces(q.shape[1], std::max<int64_t>(sequences, 1)) : q.shape[1];
}

int64_t AttentionProblem::keys() const {
  if (form.page > 0) return page_table_.columns() * form.page;
  return form.packs_keys ? pieces(k.shape[1], std::max<int64_t>(sequences, 1)) : k.shape[1];
}

Lines AttentionProblem::lines(AttentionOperands::Side side, int height, int fold) const {
  const bool of_queries = side == AttentionOperands::Queries;
  const Strided& own = of_queries ? q : k;
  const int64_t rows = own.shape[1] * fold;
  const bool is_packed = of_queries ? form.packs_queries : form.packs_keys;
  const int64_t count = own.shape[0] * own.shape[2] / fold;

  const int64_t met = of_queries ? keys() : queries() * group();
  const int64_t bytes = std::max<int64_t>(met * (form.dim + form.value_dim) * k.type.bytes(), 1);
  const int64_t sharers = of_queries ? group() / fold : 1;
  // Without a mask all tiles take as long, and there is no need to take more lines together.
  const int64_t together =
      ahead_ < kLongestSequence ? std::max<int64_t>(kSectionBytes / bytes, 1) : 1;
  return {count, is_packed ? Packing::slots(sequences, rows, height) : pieces(rows, height),
          std::min(together * sharers, count)};
}

std::vector<Operand> AttentionProblem::operands(const Lines& lines,
                                                std::initializer_list<Operand> more) const {
  std::vector<Operand> all{q,
                           k,
                           v,
                           sequences,
                           page_table_.flat(),
                           page_table_.columns(),
                           behind_,
                           ahead_,
                           scale_,
                           cap_,
                           group(),
                           query_starts_,
                           key_starts_,
                           key_lengths_,
                           sinks,
                           lines.count,
                           lines.tiles,
                           lines.section};
  all.insert(all.end(), more);
  return all;
}

}  // namespace tilewright::ops
