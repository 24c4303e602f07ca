#include "ops/latent/reference.h"

#include <algorithm>
#include <bit>

#include "ops/latent/cache.h"
#include "support/formats.h"

namespace tilewright::ops {
namespace {

int64_t whole(double x) { return std::llround(x); }
int64_t groups_of(const Matrix& kv) { return kv.shape.size() > 3 ? extent(kv, 1) : 1; }
int64_t page_of(const Matrix& kv) { return extent(kv, kv.shape.size() > 3 ? 2 : 1); }

/// The numbers that a cache of bytes stands for.
Matrix decoded(const Matrix& cache) {
  const std::optional<RowFormat> format = RowFormat::of_bytes(cache.columns());
  if (cache.type.bits != 8 || !format) return cache;
  const auto at = [cache, f = *format, page = page_of(cache)](int64_t row, int64_t column) {
    const int64_t width = cache.columns();
    const auto number = [&](Type type, int64_t offset) {
      uint64_t bits = 0;
      for (int64_t byte = offset + type.bytes(); byte-- > offset;) {
        const double value = cache.at(row / page * page + byte / width, byte % width);
        bits = bits << 8 | (cache.type == e4m3 ? encode(e4m3, value) : whole(value) & 0xFF);
      }
      return decode(type, bits);
    };
    const int64_t start = row % page * f.row_bytes();
    if (column >= f.coded)
      return number(bf16, start + f.floats_offset_bytes() + 2 * (column - f.coded));
    const int64_t scales =
        f.has_scales_inside ? start + f.coded : page * f.row_bytes() + row % page * f.scale_bytes;
    return nearest_value(bf16, number(e4m3, start + column) *
                                   number(f.scale, scales + column / f.group * f.scale.bytes()));
  };
  return {bf16, cache.with_columns(format->dim), at};
}

/// The rows of the sources are numbered on from one to the next.
class Model {
 public:
  explicit Model(KnownLatent given)
      : g(std::move(given)),
        queries(extent(g.q, 2)),
        heads(extent(g.q, 1)),
        groups(groups_of(g.sources[0].kv)),
        scale(g.scale.value_or(1 / std::sqrt(extent(g.q, 0)))) {}

  std::vector<int64_t> keys(int64_t token, int64_t group) const {
    if (!g.sources[0].indices) return of_sequence(token);
    std::vector<int64_t> found;
    for (int64_t first = 0; const auto& [kv, indices, lengths] : g.sources) {
      const int64_t rows = g.is_pooled ? kv.rows() : page_of(kv);
      const int64_t start = g.is_pooled || kv.shape[0] == 1 ? 0 : token / queries * rows;
      for (int64_t slot = 0; slot < used(lengths, token, indices->columns()); ++slot) {
        const int64_t index = whole(indices->at(token * groups + group, slot));
        if (index >= 0 && index < seen(token, rows))
          found.push_back(first + (start + index) * groups + group);
      }
      first += kv.rows();
    }
    return found;
  }

  /// If all are in use and valid.
  double keys_of_query() const {
    double sum = 0;
    for (const auto& source : g.sources)
      sum += static_cast<double>(source.indices ? source.indices->columns() : room());
    const bool is_triangle = g.is_causal && !g.sources[0].indices;
    return is_triangle ? std::max(sum - static_cast<double>(queries - 1) / 2, sum / 2) : sum;
  }

  ExactAttention exact() const {
    Matrix k = g.sources[0].kv;
    if (g.is_pooled) {
      k = decoded(k);
      k.at = [first = k, second = decoded(g.sources.back().kv)](int64_t row, int64_t column) {
        return row < first.rows() ? first.at(row, column) : second.at(row - first.rows(), column);
      };
    }
    const auto sight = [m = *this](int64_t row) {
      const auto descale = [](const MaybeMatrix& x) { return x ? x->at(0, 0) : 1; };
      return Sight{m.keys(row / m.heads, row % m.heads * m.groups / m.heads),
                   m.scale * descale(m.g.q_descale) * descale(m.g.kv_descale),
                   descale(m.g.kv_descale)};
    };
    return {g.q, k, {k.type, k.with_columns(g.value_dim), k.at}, g.sinks, {}, type(), sight};
  }

  Type type() const { return g.q.type == f16 ? f16 : bf16; }

  KnownLatent g;
  int64_t queries, heads, groups;
  double scale;

 private:
  int64_t room() const {
    return page_of(g.sources[0].kv) * (g.page_table ? g.page_table->columns() : 1);
  }
  int64_t used(const MaybeMatrix& lengths, int64_t token, int64_t most) const {
    if (!lengths) return most;
    const double given = lengths->shape.size() == 1 ? lengths->at(0, token / queries)
                                                    : lengths->at(token / queries, token % queries);
    return std::clamp<int64_t>(whole(given), 0, most);
  }
  int64_t seen(int64_t token, int64_t keys) const {
    return g.is_causal ? keys - queries + token % queries + 1 : keys;
  }

  std::vector<int64_t> of_sequence(int64_t token) const {
    const auto& [kv, indices, lengths] = g.sources[0];
    const int64_t rows = page_of(kv);
    const int64_t sequence = token / queries;
    std::vector<int64_t> found;
    for (int64_t key = 0, end = seen(token, used(lengths, token, room())); key < end; ++key) {
      const int64_t page = g.page_table ? whole(g.page_table->at(sequence, key / rows)) : sequence;
      if (page >= 0 && page < kv.shape[0]) found.push_back(page * rows + key % rows);
    }
    return found;
  }
};

}  // namespace

Reference latent_reference(const KnownLatent& given) {
  const Model m(given);
  Reference reference = m.exact().forward(m.type());
  const auto rows = static_cast<double>(given.q.rows());
  reference.flops =
      2 * rows * m.keys_of_query() * static_cast<double>(given.q.columns() + given.value_dim);
  if (given.q.type != m.type()) reference.workspace_bytes += 2 * given.q.bytes();
  for (const auto& [kv, indices, lengths] : given.sources) {
    if (indices)
      reference.unread_bytes +=
          kv.bytes() *
          std::exp(-indices->elements() / static_cast<double>(std::max<int64_t>(kv.rows(), 1)));
  }
  return reference;
}

Reference sparse_backward_reference(const KnownLatent& given, const KnownBackward& more) {
  const Model m(given);
  const auto seers = [m](int64_t key) {
    const int64_t group = key % m.groups;
    const int64_t each = m.heads / m.groups;
    std::vector<int64_t> rows;
    for (int64_t token = 0; token < m.g.q.rows() / m.heads; ++token) {
      for (auto times = std::ranges::count(m.keys(token, group), key); times > 0; --times) {
        for (int64_t head = 0; head < each; ++head)
          rows.push_back(token * m.heads + group * each + head);
      }
    }
    return rows;
  };
  const std::vector<Outcome> apart = m.exact().backward(more, m.scale, seers);
  Outcome d_kv = apart[1];
  d_kv.at = [apart](int64_t row, int64_t column) {
    const Expected as_key = apart[1].at(row, column);
    const Expected as_value = column < apart[2].columns() ? apart[2].at(row, column) : Expected{0};
    return Expected{as_key.value + as_value.value, as_key.slack + as_value.slack};
  };
  const auto rows = static_cast<double>(given.q.rows());
  const auto columns = static_cast<double>(3 * given.q.columns() + 2 * given.value_dim);
  const Matrix& kv = given.sources[0].kv;
  Reference reference{{apart[0], d_kv, apart[3]},
                      2 * rows * m.keys_of_query() * columns,
                      m.type(),
                      48 * rows + 4 * static_cast<double>(kv.rows() * (kv.columns() + 256))};
  return reference;
}

}  // namespace tilewright::ops
