#include "ops/selection/reference.h"

#include <algorithm>

#include "ops/selection/indexer.h"
#include "ops/selection/top_k.h"
#include "support/formats.h"

namespace tilewright::ops {
namespace {

/// Of the root of a product's terms' squares, since Hopper sums FP8 in 14 bits.
constexpr double kFp8Slack = 0.005;
/// Of the sum of the terms' magnitudes, for each root of their number.
constexpr double kSumSlack = 0x1p-22;

std::pair<int64_t, int64_t> range_of(const KnownBounds& bounds, int64_t query, int64_t keys) {
  const auto read = [&](const MaybeMatrix& bound, int64_t otherwise) {
    return bound ? static_cast<int64_t>(
                       std::clamp(bound->flat(query), 0.0, static_cast<double>(keys)))
                 : otherwise;
  };
  return {read(bounds.starts, 0), read(bounds.ends, keys)};
}

/// Queries or keys.
struct Side {
  Matrix codes;
  MaybeMatrix scales;

  bool is_fp4() const { return codes.type == u8 || codes.type == e2m1; }
  int64_t columns() const { return codes.columns() * (codes.type == u8 ? 2 : 1); }
  /// What applies after the `relu`.
  double factor(int64_t row) const { return scales && !is_fp4() ? scales->flat(row) : 1; }

  double at(int64_t row, int64_t column) const {
    if (!is_fp4()) return codes.at(row, column);
    const double code =
        codes.type == e2m1
            ? codes.at(row, column)
            : decode(e2m1, static_cast<uint64_t>(codes.at(row, column / 2)) >> column % 2 * 4 & 15);
    const double scale = scales->at(row, column / WidenRecipe::kGroup);
    return code * (scales->type == u8 ? decode(e8m0, static_cast<uint64_t>(scale)) : scale);
  }
};

/// The extent before the last, or 1.
int64_t height(const Matrix& x) { return x.shape.size() > 1 ? x.shape[x.shape.size() - 2] : 1; }

}  // namespace

Reference index_scores_reference(const KnownIndex& given) {
  const Side q{given.q, given.q_scales};
  const Side k{given.k, given.k_scales};
  const int64_t heads = given.weights.columns();
  const int64_t length = std::max<int64_t>(height(given.weights), 1);
  const int64_t slab = height(given.k);
  const int64_t keys = slab * (given.page_table ? given.page_table->columns() : 1);
  const bool is_fp8 = given.q.type == e4m3 && given.k.type == e4m3;
  const auto terms = static_cast<double>(heads + q.columns());

  const auto score = [=](int64_t query, int64_t key) -> Expected {
    const auto [start, end] = range_of(given.bounds, query, keys);
    if (key < start || key >= end) return {-HUGE_VAL};
    int64_t number = query / length;
    if (given.page_table) number = std::llround(given.page_table->at(number, key / slab));
    if (number < 0 || number >= given.k.rows() / slab) return {0};
    const int64_t row = number * slab + key % slab;
    Expected sum{0};
    for (int64_t head = 0; head < heads; ++head) {
      double dot = 0, squares = 0, magnitudes = 0;  // NOLINT(readability-isolate-declaration)
      for (int64_t d = 0; d < q.columns(); ++d) {
        const double term = q.at(query * heads + head, d) * k.at(row, d);
        dot += term, squares += term * term, magnitudes += std::abs(term);
      }
      const double weight =
          given.weights.at(query, head) * q.factor(query * heads + head) * k.factor(row);
      sum.value += weight * std::max(dot, 0.0);
      sum.slack += std::abs(weight) * ((is_fp8 ? kFp8Slack * std::sqrt(squares) : 0) +
                                       kSumSlack * std::sqrt(terms) * magnitudes);
    }
    return sum;
  };

  // Bounds are sampled, since there may be very many queries.
  constexpr int64_t kMostSampled = 4096;
  const int64_t queries = given.weights.rows();
  const int64_t sampled = std::min(queries, kMostSampled);
  const auto fits = [&](const MaybeMatrix& x) {
    return !x || x->elements() == static_cast<double>(queries);
  };
  double pairs = 0;
  for (int64_t i = 0; i < sampled && fits(given.bounds.starts) && fits(given.bounds.ends); ++i) {
    const auto [start, end] = range_of(given.bounds, i * (queries / sampled), keys);
    pairs += static_cast<double>(std::max<int64_t>(end - start, 0)) * static_cast<double>(queries) /
             static_cast<double>(sampled);
  }
  const int64_t sequences = queries / length;
  const double read = static_cast<double>(sequences) * static_cast<double>(keys);
  const auto scale_bytes = [](const MaybeMatrix& x) { return x ? 20 * x->elements() : 0; };
  return {.outcomes = {{f32, given.weights.with_columns(keys), score}},
          .flops = 2 * pairs * static_cast<double>(heads) * static_cast<double>(q.columns()),
          .multiplied = is_fp8 ? e4m3 : bf16,
          .workspace_bytes = (q.is_fp4() ? 4 * given.q.bytes() : scale_bytes(given.q_scales)) +
                             (k.is_fp4() ? 2 * read * static_cast<double>(k.columns())
                                         : scale_bytes(given.k_scales)),
          .may_be_infinite = {0}};
}

Reference top_k_reference(const Matrix& scores, int64_t k, const KnownBounds& bounds) {
  Checker("top_k", Loc::unknown()).expect_within("k", k, 0, kLongestSide);
  const auto chosen = remembering([=](int64_t row) {
    const auto [start, end] = range_of(bounds, row, scores.columns());
    std::vector<std::pair<double, int64_t>> ranked;
    for (int64_t position = start; position < end; ++position) {
      const double score = scores.at(row, position);
      if (score > -HUGE_VAL) ranked.emplace_back(-score, position);
    }
    std::ranges::sort(ranked);
    ranked.resize(std::min(k, std::ssize(ranked)));
    const auto positions = std::make_shared<std::vector<int64_t>>();
    for (const auto& each : ranked) positions->push_back(each.second);
    std::ranges::sort(*positions);
    return std::shared_ptr(positions);
  });
  const auto position = [=](int64_t row, int64_t slot) {
    const auto own = chosen(row);
    return Expected{slot < std::ssize(*own) ? static_cast<double>((*own)[slot]) : -1};
  };
  return {.outcomes = {{i32, scores.with_columns(k), position}},
          .workspace_bytes = scores.columns() > TopKRecipe::kSegment ? 2 * scores.elements() : 0};
}

}  // namespace tilewright::ops
