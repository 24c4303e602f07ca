#include <fmt/format.h>

#include "ops/selection/indexer.h"
#include "ops/tensors.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

constexpr int kMostHeads = 1 << 16;
constexpr int kMostColumns = 256;
/// Up to so many queries in a sequence, the plain kernel takes them one by one.
constexpr int kFewQueries = 16;

bool is_fp4(const TensorView& codes) {
  return codes.type == u8 || codes.type == e2m1.with_lanes(2);
}
int64_t columns_of(const TensorView& x) { return x.shape.back() * (is_fp4(x) ? 2 : 1); }

/// The last three dimensions of a tensor. The first two of more must be dense.
Strided as_slabs(Call& call, std::string_view name, const TensorView& tensor,
                 std::span<const Type> types) {
  const Strided four = as_heads(call, name, tensor, types);
  Strided slabs{four.data, four.type, four.device, 3};
  std::copy_n(four.shape.begin() + 1, 3, slabs.shape.begin());
  std::copy_n(four.strides.begin() + 1, 3, slabs.strides.begin());
  return slabs;
}

/// The number that ends soonest, if blocks run in rounds and each has some steps' worth of
/// overhead.
int64_t choose_splits(int64_t groups, int64_t steps, int64_t at_once) {
  constexpr int64_t kOfBlock = 6;
  const auto cost = [&](int64_t splits) {
    return pieces(groups * splits, at_once) * (pieces(steps, splits) + kOfBlock);
  };
  int64_t best = 1;
  for (int64_t splits = 2; groups * splits <= 8 * at_once; ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

class Indexer {
 public:
  Indexer(Call& call, const Activations& q, const Activations& k, const TensorView& weights,
          const IndexOptions& options)
      : call_(call),
        queries_(check_shapes(call, q, k, weights, options)),
        bounds_(call, options.bounds, queries_),
        sequences_(queries_.size() == 2 ? queries_[0] : 1),
        keys_(k.values.shape[k.values.shape.size() - 2]),
        weights_(call.dense(call.matrix("weights", weights, kFloats))) {
    form_.weight = weights.type;
    form_.heads = static_cast<int>(weights.shape.back());
    form_.dim = static_cast<int>(columns_of(q.values));
    form_.bounds = bounds_.types();
    if (options.page_table) {
      call.expect_within("k.shape[1]", keys_, 1, kLongestSide);
      page_table_ = call.dense(call.matrix("page_table", *options.page_table, kIndices)).flat();
      form_.page = static_cast<int>(keys_), form_.page_number = page_table_.type;
      keys_ *= options.page_table->shape[1];
      if (keys_ > kLongestSide) call.refuse(format("a sequence may have {} keys", kLongestSide));
    }
    read_queries(q);
    read_keys(k);
    form_.q = q_.type, form_.k = k_.type;
    form_.scales_queries = !q_scales_.is_absent(), form_.scales_keys = !k_scales_.is_absent();
  }

  Shape result_shape() const {
    Shape shape = queries_;
    shape.push_back(keys_);
    return shape;
  }

  /// With the kernel for sequences of `usual` queries.
  void launch(int64_t usual, const Array& scores) const {
    const int64_t length = queries_.back();
    std::vector<Operand> operands{sequences_,
                                  length,
                                  keys_,
                                  shaped(q_, {sequences_ * length, form_.heads, form_.dim}),
                                  q_scales_,
                                  weights_,
                                  k_,
                                  k_scales_,
                                  bounds_.starts,
                                  bounds_.ends,
                                  page_table_,
                                  as_matrix(scores).flat()};
    const Machine& machine = call_.machine();
    const bool is_cpu = machine.target.kind == Target::Host;
    const std::optional<RingIndexRecipe> ring = RingIndexRecipe::choose(form_, usual);
    if (!is_cpu && machine.target.gpu.is_hopper() && ring && suits_tma(k_)) {
      operands.emplace_back(choose_splits(sequences_ * pieces(length, ring->queries()),
                                          pieces(keys_, RingIndexRecipe::kKeys),
                                          int64_t{machine.processors} * ring->resident_blocks()));
      return call_.launch(*ring, operands);
    }
    const bool is_few = usual <= kFewQueries;
    const int rows = is_few ? std::min(static_cast<int>(round_up(form_.heads, 16)), 64) : 64;
    const PlainIndexRecipe plain{form_, rows, is_cpu ? 256 : 64, is_few};
    if (sequences_ * pieces(length, plain.queries()) > kLongestSide / pieces(keys_, plain.keys))
      call_.refuse("the call has too many tiles");
    call_.launch(plain, operands);
  }

 private:
  /// Gives the shape of the queries.
  static Shape check_shapes(const Call& call, const Activations& given_q,
                            const Activations& given_k, const TensorView& weights,
                            const IndexOptions& options) {
    const TensorView& q = given_q.values;
    const TensorView& k = given_k.values;
    const auto expect = [&](bool holds, const char* name, const TensorView& x, const char* axes) {
      if (!holds)
        call.refuse(
            format("`{}` must be {}, but has shape ({})", name, axes, fmt::join(x.shape, ", ")));
    };
    const bool has_batch = q.shape.size() == 4;
    expect(has_batch || q.shape.size() == 3, "q", q,
           "queries x heads x columns, perhaps with a batch");
    if (options.page_table) {
      const TensorView& table = *options.page_table;
      expect(has_batch, "q", q, "sequences x queries x heads x columns with `page_table`");
      expect(k.shape.size() == 3, "k", k, "pages x keys x columns with `page_table`");
      expect(table.shape.size() == 2 && table.shape[0] == q.shape[0], "page_table", table,
             "a row of pages for each sequence of `q`");
    } else {
      expect(k.shape.size() == q.shape.size() - 1 && (!has_batch || k.shape[0] == q.shape[0]), "k",
             k, has_batch ? "sequences x keys x columns, with the batch of `q`" : "keys x columns");
    }
    for (const auto& [name, x] : {std::pair{"q", &given_q}, std::pair{"k", &given_k}}) {
      call.expect_usable(name, x->values, std::array{e4m3, bf16, u8, e2m1.with_lanes(2)});
      if (x->extra) call.refuse(format("`{}` has only codes and scales", name));
    }
    if (columns_of(k) != columns_of(q))
      call.refuse(format(
          "`k` has {} columns, but `q` has {}{}", columns_of(k), columns_of(q),
          is_fp4(k) ? ". Bytes are pairs of e2m1: give e4m3 and its scales as two views" : ""));
    call.expect_within("q.shape[-2]", q.shape[q.shape.size() - 2], 1, kMostHeads);
    if (columns_of(q) < 1 || columns_of(q) > kMostColumns)
      call.refuse(
          format("a head must have 1 to {} columns, but has {}", kMostColumns, columns_of(q)));
    call.expect_shape("weights", weights, rows_of(q), "one for each query and head");
    return rows_of(weights);
  }

  void read_queries(const Activations& q) {
    if (is_fp4(q.values)) {
      const auto [codes, scales] = fp4_parts("q", q);
      const auto as_one = [&](const char* name, const TensorView& part) {
        const Strided rows = call_.dense(call_.matrix(name, part, std::array{part.type}));
        return shaped(rows, {1, rows.rows(), rows.columns()});
      };
      const Strided all = as_one("q", codes);
      q_ = widen({form_.dim, 0, i32}, all, as_one("q_scales", scales), {}, 1, all.shape[1]);
      return;
    }
    q_ = call_.dense(call_.matrix("q", q.values, std::array{q.values.type}));
    if (q.scales) q_scales_ = call_.dense(row_scales("q_scales", q));
  }

  void read_keys(const Activations& k) {
    if (is_fp4(k.values)) {
      const auto [codes, scales] = fp4_parts("k", k);
      const Strided slabs = as_slabs(call_, "k", codes, std::array{u8});
      k_ = widen({form_.dim, form_.page, form_.page_number}, slabs,
                 as_slabs(call_, "k_scales", scales, std::array{e8m0}), page_table_, sequences_,
                 keys_);
      form_.page = 0, page_table_ = {};
      return;
    }
    k_ = as_slabs(call_, "k", k.values, std::array{k.values.type});
    if (!k.scales) return;
    // TMA loads these too, whatever the number of keys.
    k_scales_ = row_scales("k_scales", k);
    const int64_t padded = round_up(k_scales_.columns(), 4);
    if (k_scales_.rows() == 1) k_scales_.strides[0] = padded;
    if (k_scales_.strides[1] == 1 && suits_tma(k_scales_) && !call_.is_rehearsal()) return;
    const Strided dense = call_.dense(k_scales_);
    k_scales_ = call_.workspace(f32, dense.rows(), padded);
    k_scales_.shape[1] = dense.columns();
    call_.scatter(dense, k_scales_);
  }

  /// As a matrix of `f32`, with a column for each head or key.
  Strided row_scales(std::string_view name, const Activations& x) const {
    TensorView scales = *x.scales;
    if (std::ranges::equal(scales.shape, with_columns(x.values, 1)))
      scales.shape = scales.shape.first(scales.shape.size() - 1);
    call_.expect_shape(name, scales, rows_of(x.values), "perhaps with a last dimension of 1");
    const Strided given = call_.matrix(name, scales, std::array{f32, e8m0});
    if (given.type == f32) return given;
    const Strided floats = call_.workspace(f32, given.rows(), given.columns());
    call_.gather(given, floats);
    return floats;
  }

  /// The codes as bytes, and their scales.
  std::pair<TensorView, TensorView> fp4_parts(const std::string& name, const Activations& x) const {
    if (!x.scales) call_.refuse(format("`{}` holds pairs of e2m1, and so needs scales", name));
    std::pair parts{x.values, *x.scales};
    parts.first.type = u8;
    if (parts.second.type == u8) parts.second.type = e8m0;
    call_.expect_type(name + "_scales", parts.second.type, std::array{e8m0});
    call_.expect_shape(name + "_scales", parts.second,
                       with_columns(x.values, pieces(form_.dim, WidenRecipe::kGroup)),
                       "one for each 32 of a row");
    return parts;
  }

  Strided widen(const WidenRecipe& recipe, const Strided& codes, const Strided& scales,
                const Strided& page_table, int64_t sequences, int64_t length) const {
    const Strided rows = call_.workspace(bf16, sequences * length, form_.dim);
    const Strided result = shaped(rows, {sequences, length, form_.dim});
    if (!rows.is_empty()) call_.launch(recipe, {codes, scales, page_table, result});
    return result;
  }

  Call& call_;
  Shape queries_;
  Bounds::Given bounds_;
  int64_t sequences_, keys_;
  IndexForm form_;
  Strided weights_, page_table_, q_, q_scales_, k_, k_scales_;
};

}  // namespace

Array index_scores(const Activations& q, const Activations& k, const TensorView& weights,
                   const IndexOptions& options, const LaunchOptions& launch, const Loc& loc) {
  Call call("index_scores", q.values, launch, loc);
  const Indexer indexer(call, q, k, weights, options);
  Array scores = call.output(f32, indexer.result_shape());
  if (as_matrix(scores).is_empty()) return scores;
  if (!call.is_rehearsal()) {
    indexer.launch(scores.shape[scores.shape.size() - 2], scores);
    return scores;
  }
  for (const int64_t length : {1, 2, kFewQueries + 1}) indexer.launch(length, scores);
  return scores;
}

}  // namespace tilewright::ops
