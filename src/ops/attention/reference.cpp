#include "ops/attention/reference.h"

#include <algorithm>

namespace tilewright::ops {
namespace {

int64_t index_at(const Matrix& x, int64_t i) { return std::llround(x.at(0, i)); }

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

Sight sight_of(const Model& m, int64_t row) {
  const int64_t s = m.sequence_of(row / m.heads, &Model::queries);
  if (s < 0) return {};
  const int64_t key_head = row % m.heads / m.group;
  const Model::Run queries = m.queries(s);
  const Model::Run keys = m.keys(s);
  const Model::Run seen = m.seen(queries.count, keys.count, row / m.heads - queries.first);
  Sight sight{.gain = m.scale * Model::descale(m.g.q_descale, s, key_head) *
                      Model::descale(m.g.k_descale, s, key_head),
              .value_gain = Model::descale(m.g.v_descale, s, key_head)};
  for (int64_t key = seen.first; key < seen.first + seen.count; ++key)
    sight.keys.push_back(m.slot(s, keys, key) * m.key_heads + key_head);
  return sight;
}

std::vector<int64_t> seers_of(const Model& m, int64_t row) {
  const int64_t s = m.sequence_of(row / m.key_heads, &Model::keys);
  if (s < 0) return {};
  const Model::Run queries = m.queries(s);
  const Model::Run keys = m.keys(s);
  const int64_t key = row / m.key_heads - keys.first;
  std::vector<int64_t> seers;
  for (int64_t i = 0; i < queries.count; ++i) {
    const auto [first, count] = m.seen(queries.count, keys.count, i);
    for (int64_t member = 0; member < m.group && key >= first && key < first + count; ++member)
      seers.push_back((queries.first + i) * m.heads + row % m.key_heads * m.group + member);
  }
  return seers;
}

ExactAttention exact(const Model& m) {
  return {m.g.q, m.g.k, m.g.v, m.g.sinks, m.g.options.softcap, m.g.q.type, [m](int64_t row) {
            return sight_of(m, row);
          }};
}

}  // namespace

Reference attention_reference(const KnownAttention& given) {
  const Model m(given);
  Reference reference =
      exact(m).forward(given.options.out_dtype.value_or(given.q.type == f16 ? f16 : bf16));
  const auto [pairs, share_read] = m.work_and_share_read();
  reference.flops = 2 * pairs * static_cast<double>(given.q.columns() + given.v.columns());
  reference.unread_bytes = (1 - share_read) * (given.k.bytes() + given.v.bytes());
  return reference;
}

Reference attention_backward_reference(const KnownAttention& given, const KnownBackward& more) {
  const Model m(given);
  const auto columns = static_cast<double>(3 * given.q.columns() + 2 * given.v.columns());
  return {exact(m).backward(more, m.scale, [m](int64_t row) { return seers_of(m, row); }),
          2 * m.work_and_share_read().first * columns, given.q.type,
          16 * static_cast<double>(given.q.rows())};
}

}  // namespace tilewright::ops
