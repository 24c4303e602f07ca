#include "ops/attention/reference.h"

#include <algorithm>
#include <set>

namespace tilewright::ops {
namespace {

using Row = std::vector<float>;

/// From the end; 1 if there is no such dimension.
int64_t extent(const Matrix& x, size_t back) {
  return back < x.shape.size() ? std::max<int64_t>(x.shape[x.shape.size() - 1 - back], 1) : 1;
}

int64_t index_at(const Matrix& x, int64_t i) { return std::llround(x.at(0, i)); }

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

/// *Tokens* number the queries of all sequences, and *slots* the keys, as they lie in memory.
class Model {
 public:
  struct Run {
    int64_t first = 0, count = 0;
  };

  explicit Model(KnownAttention given)
      : g(std::move(given)),
        heads(extent(g.q, 1)),
        key_heads(extent(g.k, 1)),
        group(std::max<int64_t>(heads / key_heads, 1)),
        scale(g.options.scale.value_or(1 / std::sqrt(extent(g.q, 0)))) {}

  int64_t sequences() const {
    return g.query_starts ? g.query_starts->columns() - 1 : extent(g.q, 3);
  }
  Run queries(int64_t s) const { return run_of(g.q, g.query_starts, s); }
  Run keys(int64_t s) const {
    Run run = run_of(g.k, g.key_starts, s);
    if (g.page_table) run.count *= g.page_table->columns();
    if (g.key_lengths) run.count = std::clamp<int64_t>(index_at(*g.key_lengths, s), 0, run.count);
    return run;
  }
  /// -1 if it has none.
  int64_t sequence_of(int64_t row, Run (Model::*runs)(int64_t) const) const {
    for (int64_t s = 0; s < sequences(); ++s) {
      const Run run = (this->*runs)(s);
      if (row >= run.first && row < run.first + run.count) return s;
    }
    return -1;
  }
  /// The keys that a sequence's query sees.
  Run seen(int64_t queries, int64_t keys, int64_t query) const {
    const int64_t position = query + keys - queries;
    const int64_t reach = std::clamp<int64_t>(g.options.window.value_or(INT32_MAX), 1, INT32_MAX);
    const int64_t first = std::max<int64_t>(position - reach + 1, 0);
    return {first, std::max<int64_t>(
                       std::min(position + (g.options.causal ? 1 : reach), keys) - first, 0)};
  }
  int64_t slot(int64_t s, const Run& keys, int64_t key) const {
    const int64_t page = extent(g.k, 2);
    return g.page_table ? std::llround(g.page_table->at(s, key / page)) * page + key % page
                        : keys.first + key;
  }
  static double descale(const MaybeMatrix& x, int64_t s, int64_t head) {
    return x ? x->at(s % extent(*x, 1), head % extent(*x, 0)) : 1;
  }

  /// A logit, and its derivative by the product over `gain`.
  std::pair<Expected, double> logit(const Row& q, const Row& k, double gain) const {
    const auto [product, slack] = dot(q, k, g.q.type);
    if (!g.options.softcap) return {{product * gain, slack * gain}, 1};
    const double cap = *g.options.softcap;
    const double squashed = std::tanh(product * gain / cap);
    return {{cap * squashed, slack * gain + cap * 0x1p-20}, 1 - squashed * squashed};
  }

  double pairs(int64_t queries, int64_t keys) const {
    const int64_t step = std::max<int64_t>(queries / 1024, 1);
    double sum = 0;
    for (int64_t i = step / 2; i < queries; i += step)
      sum += static_cast<double>(seen(queries, keys, i).count * step);
    return sum;
  }
  /// About how many pairs of a query and a key there are, if all sequences are as long as they can
  /// be.
  std::pair<double, double> work_and_share_read() const {
    const int64_t count = std::max<int64_t>(sequences(), 1);
    const int64_t queries = g.q.rows() / heads / count;
    const int64_t keys =
        g.page_table ? g.page_table->columns() * extent(g.k, 2) : g.k.rows() / key_heads / count;
    const auto read =
        static_cast<double>(count * (keys - seen(queries, keys, 0).first) * key_heads);
    return {pairs(queries, keys) * static_cast<double>(count * heads),
            std::min(read / static_cast<double>(std::max<int64_t>(g.k.rows(), 1)), 1.0)};
  }

  KnownAttention g;
  int64_t heads, key_heads, group;
  double scale;

 private:
  static Run run_of(const Matrix& x, const MaybeMatrix& starts, int64_t s) {
    const int64_t rows = extent(x, 2);
    if (!starts) return {s * rows, rows};
    const int64_t first = std::clamp<int64_t>(index_at(*starts, s), 0, rows);
    return {first, std::clamp(index_at(*starts, s + 1), first, rows) - first};
  }
};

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

struct Weighed {
  struct Term {
    int64_t row;  ///< Of `k` and `v`.
    double weight, logit_slack;
  };

  std::vector<Term> terms;
  Expected lse{-HUGE_VAL};
  double largest = 0, value_gain = 1;
};

Weighed weigh(const Model& m, int64_t row, const KnownRows& q_rows, const KnownRows& k_rows) {
  const int64_t s = m.sequence_of(row / m.heads, &Model::queries);
  if (s < 0) return {};
  const int64_t key_head = row % m.heads / m.group;
  const Model::Run queries = m.queries(s);
  const Model::Run keys = m.keys(s);
  const Model::Run seen = m.seen(queries.count, keys.count, row / m.heads - queries.first);
  if (seen.count == 0) return {};
  const double gain = m.scale * Model::descale(m.g.q_descale, s, key_head) *
                      Model::descale(m.g.k_descale, s, key_head);
  Weighed w{.value_gain = Model::descale(m.g.v_descale, s, key_head)};
  std::vector<int64_t> rows;
  for (int64_t key = seen.first; key < seen.first + seen.count; ++key)
    rows.push_back(m.slot(s, keys, key) * m.key_heads + key_head);
  k_rows.work_out(rows);
  w.terms.resize(rows.size());
  on_all_cores(seen.count, [&, &query = q_rows(row)](int64_t i) {
    const auto [logit, slack] = m.logit(query, k_rows(rows[i]), gain).first;
    w.terms[i] = {rows[i], logit, slack + 0x1p-12};
  });
  const double top = std::ranges::max(w.terms, {}, &Weighed::Term::weight).weight;
  double sum = 0;
  for (Weighed::Term& term : w.terms) sum += term.weight = std::exp(term.weight - top);
  w.lse = {top + std::log(sum), std::abs(top) * 0x1p-21};
  for (const Weighed::Term& term : w.terms)
    w.lse.slack += term.weight / sum * std::expm1(term.logit_slack);
  w.largest = 1 / (sum + (m.g.sinks ? std::exp(m.g.sinks->at(0, row % m.heads) - top) : 0));
  for (Weighed::Term& term : w.terms) term.weight *= w.largest;
  return w;
}

/// What the backward pass knows of a query and a head.
struct Incoming {
  double divisor = HUGE_VAL, mean = 0, mean_slack = 0, sink_term = 0;
};

}  // namespace

Reference attention_reference(const KnownAttention& given) {
  const auto m = std::make_shared<Model>(given);
  const auto weighed =
      remembering([m, q_rows = KnownRows(given.q), k_rows = KnownRows(given.k)](int64_t row) {
        return std::make_shared<Weighed>(weigh(*m, row, q_rows, k_rows));
      });
  const Type type = given.q.type;
  const auto element = [m, weighed, type](int64_t row, int64_t column) {
    // Weights under this share of the largest may be lost.
    const double least = type == e4m3 ? 0x1p-18 : (type == f16 ? 0x1p-25 : 0);
    const Weighed& w = *weighed(row);
    RoundedSum sum;
    for (const auto& [at, weight, logit_slack] : w.terms) {
      const double value = m->g.v.at(at, column) * w.value_gain;
      sum.add(weight * value, std::abs(value) * (weight * (std::expm1(logit_slack) + w.lse.slack) +
                                                 std::min(weight, least * w.largest)));
    }
    return sum.of(type);
  };
  const Outcome out{given.options.out.value_or(type == f16 ? f16 : bf16),
                    given.q.with_columns(given.v.columns()), element};
  Outcome lse{f32, given.q.shape, [m, weighed](int64_t token, int64_t head) {
                return weighed(token * m->heads + head)->lse;
              }};
  if (lse.shape.size() > 1) lse.shape.pop_back();

  const auto [pairs, share_read] = m->work_and_share_read();
  Reference reference{
      {out, lse}, 2 * pairs * static_cast<double>(given.q.columns() + given.v.columns()), type};
  reference.workspace_bytes = 256 << 20;
  reference.unread_bytes = (1 - share_read) * (given.k.bytes() + given.v.bytes());
  reference.may_be_infinite = {1};
  // Only the first and the last sequence, whose keys are then worked out once.
  reference.affordable_rows = [m, tokens = lse.rows()](size_t outcome) {
    const int64_t length = std::min(extent(m->g.q, 2), tokens);
    const int64_t each = outcome == 0 ? m->heads : 1;
    std::vector<int64_t> rows;
    for (const int64_t token : std::set{int64_t{0}, length / 7, length * 5 / 8, tokens - 1}) {
      for (int64_t head = 0; head < each && tokens > 0; ++head) rows.push_back(token * each + head);
    }
    return rows;
  };
  return reference;
}

Reference attention_backward_reference(const KnownAttention& given, const KnownBackward& more) {
  const auto m = std::make_shared<Model>(given);
  const KnownRows q(given.q);
  const KnownRows k(given.k);
  const KnownRows v(given.v);
  const KnownRows d_out(more.d_out);
  const auto incoming = remembering([=, out = KnownRows(more.out)](int64_t row) {
    const double lse = more.lse.at(row / m->heads, row % m->heads);
    const double sink = m->g.sinks ? m->g.sinks->at(0, row % m->heads) : -HUGE_VAL;
    if (lse == -HUGE_VAL) return Incoming();
    const double divisor = std::max(lse, sink) + std::log1p(std::exp(-std::abs(lse - sink)));
    const auto [mean, slack] = dot(d_out(row), out(row), f32);
    const double d_lse = more.d_lse ? more.d_lse->at(row / m->heads, row % m->heads) : 0;
    return Incoming{divisor, d_lse == 0 ? mean : mean - d_lse * std::exp(divisor - lse), slack,
                    -mean / (1 + std::exp(lse - sink))};
  });

  enum Of : uint8_t { Queries, Keys, Values };
  const Type type = given.q.type;
  const auto add = [=](RoundedSum& sum, Of of, int64_t query, int64_t key, int64_t column) {
    const Incoming in = incoming(query);
    const auto [logit, through_cap] = m->logit(q(query), k(key), m->scale);
    const double weight = std::exp(logit.value - in.divisor);
    const double doubt = std::expm1(logit.slack + (std::abs(logit.value) + 64) * 0x1p-21);
    const double lost = type == f16 ? 0x1p-25 : 0;
    if (of == Values) {
      const double by = d_out(query)[column];
      return sum.add(weight * by, std::abs(by) * (weight * doubt + lost));
    }
    const auto [d_weight, slack] = dot(d_out(query), v(key), type);
    const double d_logit = weight * (d_weight - in.mean);
    const double by = m->scale * (of == Queries ? k(key) : q(query))[column];
    sum.add(d_logit * through_cap * by,
            std::abs(by) * (std::abs(d_logit) * doubt + weight * (slack + in.mean_slack) + lost));
  };
  const auto of_queries = [=](int64_t row, int64_t column) {
    RoundedSum sum;
    if (const int64_t s = m->sequence_of(row / m->heads, &Model::queries); s >= 0) {
      const Model::Run keys = m->keys(s);
      const auto [first, count] =
          m->seen(m->queries(s).count, keys.count, row / m->heads - m->queries(s).first);
      for (int64_t key = keys.first + first; key < keys.first + first + count; ++key)
        add(sum, Queries, row, key * m->key_heads + row % m->heads / m->group, column);
    }
    return sum.of(type);
  };
  const auto of_keys = [=](Of of) {
    return [=](int64_t row, int64_t column) {
      RoundedSum sum;
      const int64_t s = m->sequence_of(row / m->key_heads, &Model::keys);
      const Model::Run queries = s < 0 ? Model::Run() : m->queries(s);
      const Model::Run keys = s < 0 ? Model::Run() : m->keys(s);
      const int64_t key = row / m->key_heads - keys.first;
      for (int64_t i = 0; i < queries.count; ++i) {
        const auto [first, count] = m->seen(queries.count, keys.count, i);
        for (int64_t member = 0; member < m->group && key >= first && key < first + count; ++member)
          add(sum, of, (queries.first + i) * m->heads + row % m->key_heads * m->group + member, row,
              column);
      }
      return sum.of(type);
    };
  };
  const auto of_sinks = [=](int64_t /*row*/, int64_t head) {
    Expected sum{0};
    for (int64_t row = head; row < m->g.q.rows(); row += m->heads) {
      const Incoming in = incoming(row);
      sum.value += in.sink_term, sum.slack += in.mean_slack + std::abs(in.sink_term) * 0x1p-16;
    }
    return sum;
  };
  const auto columns = static_cast<double>(3 * given.q.columns() + 2 * given.v.columns());
  return {{{type, given.q.shape, of_queries},
           {type, given.k.shape, of_keys(Keys)},
           {type, given.v.shape, of_keys(Values)},
           {f32, {given.sinks ? m->heads : 0}, of_sinks}},
          2 * m->work_and_share_read().first * columns,
          type,
          16 * static_cast<double>(given.q.rows())};
}

}  // namespace tilewright::ops
