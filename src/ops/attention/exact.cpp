#include "ops/attention/exact.h"

#include <algorithm>
#include <set>

namespace tilewright::ops {
namespace {

using Row = std::vector<float>;

/// A sum whose terms are each rounded on their own, so that their errors cancel in part.
class RoundedSum {
 public:
  void add(double term, double slack) {
    sum_ += term, magnitudes_ += std::abs(term), squares_ += term * term, slack_ += slack;
  }
  Expected of(Type rounded) const {
    const double step = rounded == e4m3 ? 0x1p-4 : (rounded == f16 ? 0x1p-11 : 0x1p-8);
    return {sum_, slack_ + step * std::min(magnitudes_, 3 * std::sqrt(squares_)) +
                      magnitudes_ * (rounded == e4m3 ? 0x1p-8 : 0x1p-14)};
  }

 private:
  double sum_ = 0, magnitudes_ = 0, squares_ = 0, slack_ = 0;
};

Expected dot(const Row& a, const Row& b, Type multiplied) {
  double sum = 0;
  double squares = 0;
  for (size_t d = 0; d < a.size(); ++d) {
    const double term = double{a[d]} * b[d];
    sum += term, squares += term * term;
  }
  const auto count = static_cast<double>(a.size());
  if (multiplied != e4m3) return {sum, std::sqrt(squares * count) * 0x1p-20};
  // Hopper cuts each term, and the sum after every 32, 13 bits below the largest of those.
  return {sum,
          (std::abs(sum) + std::sqrt(squares)) * 0x1p-13 * (1.5 * std::sqrt(count) + count / 32)};
}

/// The rows of a tensor, each worked out once. Its copies share them.
class KnownRows {
 public:
  explicit KnownRows(Matrix x) : x_(std::move(x)) {}

  /// Threads may call it at once for rows that have been worked out.
  const Row& operator()(int64_t row) const {
    const auto found = rows_->find(row);
    Row& values = found != rows_->end() ? found->second : (*rows_)[row];
    while (std::ssize(values) < x_.columns())
      values.push_back(static_cast<float>(x_.at(row, std::ssize(values))));
    return values;
  }
  /// On all cores.
  void work_out(const std::vector<int64_t>& rows) const {
    std::vector<int64_t> missing;
    for (const int64_t row : rows) {
      if (rows_->try_emplace(row).second) missing.push_back(row);
    }
    on_all_cores(std::ssize(missing), [&](int64_t i) { (*this)(missing[i]); });
  }

 private:
  Matrix x_;
  std::shared_ptr<std::unordered_map<int64_t, Row>> rows_ =
      std::make_shared<std::unordered_map<int64_t, Row>>();
};

/// A logit, and its derivative by the product over `gain`.
std::pair<Expected, double> logit_of(const ExactAttention& a, const Row& q, const Row& k,
                                     double gain) {
  const auto [product, slack] = dot(q, k, a.multiplied);
  if (!a.softcap) return {{product * gain, slack * gain}, 1};
  const double cap = *a.softcap;
  const double squashed = std::tanh(product * gain / cap);
  return {{cap * squashed, slack * gain + cap * 0x1p-20}, 1 - squashed * squashed};
}

double sink_of(const ExactAttention& a, int64_t row) {
  return a.sinks ? a.sinks->at(0, row % extent(a.q, 1)) : -HUGE_VAL;
}

struct Weighed {
  struct Term {
    int64_t row;  ///< Of `k` and `v`.
    double weight, logit_slack;
  };

  std::vector<Term> terms;
  Expected lse{-HUGE_VAL};
  double largest = 0, value_gain = 1;
};

Weighed weigh(const ExactAttention& a, int64_t row, const KnownRows& q_rows,
              const KnownRows& k_rows) {
  const Sight sight = a.sight(row);
  if (sight.keys.empty()) return {};
  Weighed w{.value_gain = sight.value_gain};
  k_rows.work_out(sight.keys);
  w.terms.resize(sight.keys.size());
  on_all_cores(std::ssize(sight.keys), [&, &query = q_rows(row)](int64_t i) {
    const auto [logit, slack] = logit_of(a, query, k_rows(sight.keys[i]), sight.gain).first;
    w.terms[i] = {sight.keys[i], logit, slack + 0x1p-12};
  });
  const double top = std::ranges::max(w.terms, {}, &Weighed::Term::weight).weight;
  double sum = 0;
  for (Weighed::Term& term : w.terms) sum += term.weight = std::exp(term.weight - top);
  w.lse = {top + std::log(sum), std::abs(top) * 0x1p-21};
  for (const Weighed::Term& term : w.terms)
    w.lse.slack += term.weight / sum * std::expm1(term.logit_slack);
  w.largest = 1 / (sum + std::exp(sink_of(a, row) - top));
  for (Weighed::Term& term : w.terms) term.weight *= w.largest;
  return w;
}

/// What the backward pass knows of a query and a head.
struct RowFacts {
  double divisor = HUGE_VAL, mean = 0, mean_slack = 0, sink_term = 0;
};

}  // namespace

int64_t extent(const Matrix& x, size_t back) {
  return back < x.shape.size() ? std::max<int64_t>(x.shape[x.shape.size() - 1 - back], 1) : 1;
}

Reference ExactAttention::forward(Type out) const {
  const int64_t heads = extent(q, 1);
  const auto weighed =
      remembering([a = *this, q_rows = KnownRows(q), k_rows = KnownRows(k)](int64_t row) {
        return std::make_shared<Weighed>(weigh(a, row, q_rows, k_rows));
      });
  const auto element = [v = v, weighed, type = multiplied](int64_t row, int64_t column) {
    // Weights under this share of the largest may be lost.
    const double least = type == e4m3 ? 0x1p-18 : (type == f16 ? 0x1p-25 : 0);
    const Weighed& w = *weighed(row);
    RoundedSum sum;
    for (const auto& [at, weight, logit_slack] : w.terms) {
      const double value = v.at(at, column) * w.value_gain;
      sum.add(weight * value, std::abs(value) * (weight * (std::expm1(logit_slack) + w.lse.slack) +
                                                 std::min(weight, least * w.largest)));
    }
    return sum.of(type);
  };
  Outcome lse{f32, q.shape, [heads, weighed](int64_t token, int64_t head) {
                return weighed(token * heads + head)->lse;
              }};
  if (lse.shape.size() > 1) lse.shape.pop_back();

  Reference reference{{{out, q.with_columns(v.columns()), element}, lse}, 0, multiplied};
  reference.workspace_bytes = 256 << 20;
  reference.may_be_infinite = {1};
  // Only the first and the last sequence, whose keys are then worked out once.
  reference.affordable_rows = [heads, tokens = lse.rows(), queries = extent(q, 2)](size_t outcome) {
    const int64_t length = std::min(queries, tokens);
    const int64_t each = outcome == 0 ? heads : 1;
    std::vector<int64_t> rows;
    for (const int64_t token : std::set{int64_t{0}, length / 7, length * 5 / 8, tokens - 1}) {
      for (int64_t head = 0; head < each && tokens > 0; ++head) rows.push_back(token * each + head);
    }
    return rows;
  };
  return reference;
}

std::vector<Outcome> ExactAttention::backward(const KnownBackward& more, double scale,
                                              const Seers& seers) const {
  const auto a = std::make_shared<ExactAttention>(*this);
  const int64_t heads = extent(q, 1);
  const KnownRows queries(q);
  const KnownRows keys(k);
  const KnownRows values(v);
  const KnownRows d_out(more.d_out);
  const auto facts = remembering([=, out = KnownRows(more.out)](int64_t row) {
    const double lse = more.lse.at(row / heads, row % heads);
    const double sink = sink_of(*a, row);
    if (lse == -HUGE_VAL) return RowFacts();
    const double divisor = std::max(lse, sink) + std::log1p(std::exp(-std::abs(lse - sink)));
    const auto [mean, slack] = dot(d_out(row), out(row), f32);
    const double d_lse = more.d_lse ? more.d_lse->at(row / heads, row % heads) : 0;
    return RowFacts{divisor, d_lse == 0 ? mean : mean - d_lse * std::exp(divisor - lse), slack,
                    -mean / (1 + std::exp(lse - sink))};
  });

  enum Of : uint8_t { Queries, Keys, Values };
  const Type type = multiplied;
  const auto add = [=](RoundedSum& sum, Of of, int64_t query, int64_t key, int64_t column) {
    const RowFacts in = facts(query);
    const auto [logit, through_cap] = logit_of(*a, queries(query), keys(key), scale);
    const double weight = std::exp(logit.value - in.divisor);
    const double doubt = std::expm1(logit.slack + (std::abs(logit.value) + 64) * 0x1p-21);
    const double lost = type == f16 ? 0x1p-25 : 0;
    if (of == Values) {
      const double by = d_out(query)[column];
      return sum.add(weight * by, std::abs(by) * (weight * doubt + lost));
    }
    const auto [d_weight, slack] = dot(d_out(query), values(key), type);
    const double d_logit = weight * (d_weight - in.mean);
    const double by = scale * (of == Queries ? keys(key) : queries(query))[column];
    sum.add(d_logit * through_cap * by,
            std::abs(by) * (std::abs(d_logit) * doubt + weight * (slack + in.mean_slack) + lost));
  };
  const auto of_queries = [=](int64_t row, int64_t column) {
    RoundedSum sum;
    for (const int64_t key : a->sight(row).keys) add(sum, Queries, row, key, column);
    return sum.of(type);
  };
  const auto of_keys = [=, seers = remembering(seers)](Of of) {
    return [=](int64_t row, int64_t column) {
      RoundedSum sum;
      for (const int64_t query : seers(row)) add(sum, of, query, row, column);
      return sum.of(type);
    };
  };
  const auto of_sinks = [=](int64_t /*row*/, int64_t head) {
    Expected sum{0};
    for (int64_t row = head; row < a->q.rows(); row += heads) {
      const RowFacts in = facts(row);
      sum.value += in.sink_term, sum.slack += in.mean_slack + std::abs(in.sink_term) * 0x1p-16;
    }
    return sum;
  };
  return {{type, q.shape, of_queries},
          {type, k.shape, of_keys(Keys)},
          {type, v.shape, of_keys(Values)},
          {f32, {sinks ? heads : 0}, of_sinks}};
}

}  // namespace tilewright::ops
