#include "ops/experts/reference.h"

#include <algorithm>
#include <numeric>

#include "ops/experts/route.h"

namespace tilewright::ops {
namespace {

constexpr double kScoreSlack = 1e-5;  ///< Relative.
constexpr double kNearTie = 2e-6;

using Row = std::vector<double>;

Row scores_of(Scoring scoring, const Row& logits) {
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (const double x : logits) sum += std::exp(x - largest);
  Row scores;
  for (const double x : logits) {
    scores.push_back(scoring == Scoring::Softmax ? std::exp(x - largest) / sum
                     : scoring == Scoring::Sigmoid
                         ? 1 / (1 + std::exp(-x))
                         : std::sqrt(x > 20 ? x : std::log1p(std::exp(x))));
  }
  return scores;
}

struct Choice {
  std::vector<int64_t> experts;
  Row weights;
  bool is_sure = true;

  /// The best `count`, best first. With `are_rounded`, ranks that are near each other are in doubt.
  std::vector<int64_t> best(const Row& ranks, int count, bool are_rounded) {
    std::vector<int64_t> order(ranks.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return ranks[i]; });
    for (int i = 0; i < count && i + 1 < std::ssize(order) && are_rounded; ++i) {
      const double rank = ranks[order[i]];
      is_sure &= rank - ranks[order[i + 1]] > kNearTie * (1 + std::abs(rank));
    }
    order.resize(count);
    return order;
  }

  void choose(const Router& router, Row ranks, bool are_rounded) {
    const int size = router.experts / router.groups;
    Row of_groups;
    for (auto first = ranks.begin(); first != ranks.end(); first += size) {
      Row top(router.group_top);
      std::partial_sort_copy(first, first + size, top.begin(), top.end(), std::greater());
      of_groups.push_back(std::accumulate(top.begin(), top.end(), 0.0));
    }
    const std::vector<int64_t> kept =
        best(of_groups, router.top_groups, are_rounded || router.group_top > 1);
    for (int expert = 0; expert < router.experts; ++expert) {
      if (std::ranges::count(kept, expert / size) == 0) ranks[expert] = -HUGE_VAL;
    }
    experts = best(ranks, router.k, are_rounded);
  }
};

}  // namespace

Reference route_reference(const Matrix& logits, int64_t k, const RouteOptions& options,
                          const MaybeMatrix& bias, const MaybeMatrix& mask,
                          const MaybeMatrix& experts) {
  const Router router(Checker("route", Loc::unknown()), logits.columns(), k, options,
                      bias.has_value());
  const auto choice = remembering([=, scale = options.scale](int64_t token) {
    Row own;
    for (int e = 0; e < router.experts; ++e) own.push_back(logits.at(token, e));
    const Row scores = scores_of(router.scoring, own);
    Choice made;
    if (experts) {
      for (int slot = 0; slot < k; ++slot)
        made.experts.push_back(std::llround(experts->at(token, slot)));
    } else {
      Row ranks = router.ranks_logits ? own : scores;
      for (int e = 0; e < router.experts && bias; ++e) ranks[e] += bias->at(0, e);
      made.choose(router, ranks, bias || !router.ranks_logits);
    }
    const bool is_masked = mask && mask->at(token / mask->columns(), token % mask->columns()) == 0;
    for (int64_t& expert : made.experts) {
      if (is_masked || expert < 0 || expert >= router.experts) expert = -1;
      made.weights.push_back(expert < 0 ? 0 : scores[expert]);
    }
    const double sum = std::accumulate(made.weights.begin(), made.weights.end(), Router::kLeastSum);
    for (double& weight : made.weights) weight *= scale / (router.normalizes ? sum : 1);
    return made;
  });
  const auto weight = [=](int64_t token, int64_t slot) {
    const Choice own = choice(token);
    return own.is_sure ? Expected{own.weights[slot], std::abs(own.weights[slot]) * kScoreSlack}
                       : kAnything;
  };
  const auto expert = [=](int64_t token, int64_t slot) {
    const Choice own = choice(token);
    return own.is_sure ? Expected{static_cast<double>(own.experts[slot])} : kAnything;
  };
  return {{{f32, logits.with_columns(k), weight}, {i32, logits.with_columns(k), expert}}};
}

Reference permute_reference(const Matrix& x, const Matrix& experts, int64_t count,
                            int64_t first_expert) {
  struct Sorted {
    std::vector<int64_t> slots, places, counts;
  };
  const int64_t k = experts.columns();
  const int64_t total = experts.rows() * k;
  const auto sorted = remembering([=](int64_t) {
    std::vector<std::vector<int64_t>> buckets(count);
    for (int64_t slot = 0; slot < total; ++slot) {
      const int64_t own = std::llround(experts.at(slot / k, slot % k)) - first_expert;
      if (own >= 0 && own < count) buckets[own].push_back(slot);
    }
    const auto all = std::make_shared<Sorted>();
    all->places.assign(total, -1);
    for (const std::vector<int64_t>& bucket : buckets) {
      all->counts.push_back(std::ssize(bucket));
      for (const int64_t slot : bucket)
        all->places[slot] = std::ssize(all->slots), all->slots.push_back(slot);
    }
    return std::shared_ptr(all);
  });
  const auto exact = [](int64_t n) { return Expected{static_cast<double>(n)}; };
  const auto row = [=](int64_t i, int64_t j) {
    return i < std::ssize(sorted(0)->slots) ? Expected{x.at(sorted(0)->slots[i] / k, j)}
                                            : kAnything;
  };
  return {
      .outcomes = {{x.type, {total, x.columns()}, row},
                   {i32, {count}, [=](int64_t, int64_t e) { return exact(sorted(0)->counts[e]); }},
                   {i32, experts.shape,
                    [=](int64_t i, int64_t j) { return exact(sorted(0)->places[i * k + j]); }}},
      .workspace_bytes = 8192 + 8 * static_cast<double>(count),
      .leaves_gaps = true};
}

Reference combine_reference(const Matrix& rows, const Matrix& places, const MaybeMatrix& weights,
                            const MaybeMatrix& add) {
  const auto element = [=](int64_t token, int64_t j) {
    Expected sum{add ? add->at(token, j) : 0};
    for (int64_t slot = 0; slot < places.columns(); ++slot) {
      const int64_t place = std::llround(places.at(token, slot));
      if (place < 0 || place >= rows.rows()) continue;
      sum.value += rows.at(place, j) * (weights ? weights->at(token, slot) : 1);
      sum.slack += std::abs(sum.value) * 0x1p-23;
    }
    return sum;
  };
  return {{{rows.type, places.with_columns(rows.columns()), element}}};
}

}  // namespace tilewright::ops
