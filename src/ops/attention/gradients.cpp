#include "ops/attention/gradients.h"

#include "ops/attention/incoming.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

/// The *kept* rows are those whose gradient a block sums. Its scores have a row for each.
class Gradients {
 public:
  Gradients(KernelBuilder& kernel, const GradientRecipe& recipe)
      : r_(recipe),
        o_(kernel, recipe.form),
        d_out_(declare_heads(kernel, "d_out", r_.form.q, o_.q.shape(), r_.form.value_dim)),
        divisors_(declare_facts(kernel, "divisors", o_.q.shape())),
        means_(declare_facts(kernel, "means", o_.q.shape())),
        d_kept_(kernel.input("d_kept", r_.form.q, (keeps_queries() ? o_.q : o_.k).shape())),
        d_values_(kernel.input("d_values", r_.form.q, o_.v.shape())),
        dim_(static_cast<int>(round_up(r_.form.dim, 16))),
        value_dim_(static_cast<int>(round_up(r_.form.value_dim, 16))) {}

  void launch() const {
    for (const Expr& item : grid({o_.items()}, {.threads = 2 * r_.rows})) {
      const Assignment own = o_.assign(item, r_.side(), r_.rows).first;
      const Sequence& s = own.sequence;
      const Expr row = own.tile * r_.rows;
      for (Taken _ : when(!r_.form.packs_queries || row < room(s).count)) sum_up(s, own.head, row);
    }
  }

 private:
  bool keeps_queries() const { return r_.of == GradientRecipe::Queries; }
  bool needs_scores_gradient() const { return r_.of != GradientRecipe::Values; }
  bool sums_values() const { return r_.of >= GradientRecipe::Values; }

  /// The rows that get a gradient. Those of a cache beyond its length get zero.
  Span room(const Sequence& s) const {
    return keeps_queries() ? s.queries : o_.room_for_keys(s.number);
  }

  void load_queries(const Sequence& s, const Expr& head, const Expr& row, const Tile& q,
                    const Tile& d_out, const Tile& divisors, const Tile& means) const {
    const Span& span = s.queries;
    const Slice used{-s.diagonal() - o_.ahead, select(s.keys.count > 0, span.count, 0)};
    o_.load(o_.q, span, head, row, used, q);
    o_.load(d_out_, span, head, row, used, d_out);
    const auto load = [&](const Tensor& from, const Tile& to) {
      for (const Expr& i : parallel(to.shape()[0])) {
        const Expr fact = from(span.batch, head, span.first + row + i);
        to(i) = r_.form.packs_queries ? select(row + i < span.count, fact, 0.0) : fact;
      }
    };
    load(divisors_, divisors);
    if (needs_scores_gradient()) load(means_, means);
  }

  void load_keys(const Sequence& s, const Expr& head, const Expr& row, const Tile& k,
                 const Tile& v) const {
    o_.load(o_.k, s.keys, head, row, {0, s.keys.count}, k);
    if (needs_scores_gradient()) o_.load(o_.v, s.keys, head, row, {0, s.keys.count}, v);
  }

  /// The rows of the other side that one meets, from the first to the end. Queries that do not
  /// exist may be among them, and add nothing.
  std::pair<Expr, Expr> met_by(const Sequence& s, const Expr& row) const {
    if (keeps_queries()) {
      const Expr position = row + s.diagonal();
      return {position - o_.behind, min(position + o_.ahead + 1, s.keys.count)};
    }
    const Expr query = row - s.diagonal();
    return {query - o_.ahead, select(row < s.keys.count, query + o_.behind + 1, -kLongestSequence)};
  }

  /// The first of those that a tile meets, and the steps that cover them.
  std::pair<Expr, Expr> met_by_tile(const Sequence& s, const Expr& row) const {
    const int alignment = keeps_queries() ? 1 : 4;  // For TMA to load the queries' facts.
    const Expr first = let("first", max(met_by(s, row).first, 0) / alignment * alignment);
    const Expr last =
        keeps_queries() ? row + r_.rows - 1 : clamp(s.keys.count - 1, row, row + r_.rows - 1);
    const Expr end = min(met_by(s, last).second, (keeps_queries() ? s.keys : s.queries).count);
    return {first, let("steps", ceil_div(max(end - first, 0), r_.others))};
  }

  void mask(const Sequence& s, const Expr& row, const Expr& other, const Tile& scores) const {
    const auto [top, bottom] = std::pair(met_by(s, row), met_by(s, row + r_.rows - 1));
    for (Taken _ :
         when((other < bottom.first) | (other + r_.others > min(top.second, bottom.second)))) {
      for (auto [i, j] : parallel(r_.rows, r_.others)) {
        const auto [first, end] = met_by(s, row + i);
        const Expr is_seen = cast(u32, other + j - first) < cast(u32, max(end - first, 0));
        scores(i, j) = select(is_seen, scores(i, j), -infinity(f32));
      }
    }
  }

  void sum_up(const Sequence& s, const Expr& head, const Expr& row) const {
    const Type type = r_.form.q;
    const int queries = keeps_queries() ? r_.rows : r_.others;
    const int keys = keeps_queries() ? r_.others : r_.rows;
    const auto facts = keeps_queries() ? fragment : shared;
    const Tile q = shared("q_tile", type, {queries, dim_});
    const Tile d_out = shared("d_out_tile", type, {queries, value_dim_});
    const Tile divisors = facts("divisor", f32, {queries}, {});
    const Tile means = facts("mean", f32, {queries}, {});
    const Tile k = shared("k_tile", type, {keys, dim_});
    const Tile v = shared("v_tile", type, {keys, value_dim_});
    const Tile d_kept = fragment("d_kept_sum", f32, {r_.rows, dim_});
    const Tile d_values = fragment("d_values_sum", f32, {r_.rows, value_dim_});
    const Expr key_head = keeps_queries() ? let("key_head", trunc_div(head, o_.group)) : head;

    keeps_queries() ? load_queries(s, head, row, q, d_out, divisors, means)
                    : load_keys(s, head, row, k, v);
    if (needs_scores_gradient()) clear(d_kept);
    if (sums_values()) clear(d_values);
    const auto [first, steps] = met_by_tile(s, row);
    const Expr slope = let("slope", o_.slope(o_.scale));
    for (const Expr& member : serial(keeps_queries() ? 1 : o_.group)) {
      for (const Expr& trip : pipelined(steps, {r_.stages})) {
        const Expr other = first + trip * r_.others;
        keeps_queries()
            ? load_keys(s, key_head, other, k, v)
            : load_queries(s, head * o_.group + member, other, q, d_out, divisors, means);
        step(s, row, other, slope, {q, d_out, divisors, means, k, v, d_kept, d_values});
      }
    }

    const auto store = [&](const Tile& sums, const Expr& factor, const Tensor& to) {
      // A key that no query sees may hold anything.
      for (auto [i, d] : parallel(r_.rows, sums.shape()[1])) {
        sums(i, d) = select(keeps_queries() || row + i >= s.diagonal() - o_.behind,
                            sums(i, d) * factor, 0.0);
      }
      o_.store(sums, to, room(s), head, row);
    };
    if (needs_scores_gradient()) store(d_kept, o_.scale, d_kept_);
    if (sums_values()) store(d_values, 1.0, d_values_);
  }

  struct Tiles {
    const Tile &q, &d_out, &divisors, &means, &k, &v, &d_kept, &d_values;
  };

  /// The exponentials need only registers, so they overlap the gemm that is written before them.
  void step(const Sequence& s, const Expr& row, const Expr& other, const Expr& slope,
            const Tiles& t) const {
    const Tile scores = fragment("scores", f32, {r_.rows, r_.others});
    const Tile weights = fragment("weights", f32, {r_.rows, r_.others});
    const Tile d_weights = fragment("d_weights", f32, {r_.rows, r_.others});
    const auto query = [&](const Expr& i, const Expr& j) { return keeps_queries() ? i : j; };
    const auto multiply = [&](const Tile& of_queries, const Tile& of_keys, const Tile& into) {
      gemm(keeps_queries() ? of_queries : of_keys, keeps_queries() ? of_keys : of_queries, into,
           {.transpose_b = true, .clear = true});
    };
    const auto rounded = [&](const Tile& exact) {
      Tile narrow = fragment("rounded", r_.form.q, exact.shape());
      copy(exact, narrow);
      return narrow;
    };

    multiply(t.q, t.k, scores);
    if (r_.form.is_capped) {
      for (auto [i, j] : parallel(r_.rows, r_.others))
        scores(i, j) = o_.squashed(scores(i, j), o_.scale);
    }
    mask(s, row, other, scores);
    const Tile divisors = fragment("divisor", f32, t.divisors.shape());
    copy(t.divisors, divisors);
    if (needs_scores_gradient()) multiply(t.d_out, t.v, d_weights);
    for (auto [i, j] : parallel(r_.rows, r_.others))
      weights(i, j) = exp2(fma(scores(i, j), slope, -divisors(query(i, j))));
    if (!needs_scores_gradient()) return gemm(rounded(weights), t.d_out, t.d_values);
    for (auto [i, j] : parallel(r_.rows, r_.others)) {
      const Expr through_cap =
          r_.form.is_capped ? max(1.0 - scores(i, j) * scores(i, j), 0.0) : 1.0;
      d_weights(i, j) = weights(i, j) * (d_weights(i, j) - t.means(query(i, j))) * through_cap;
    }
    const Tile d_scores = rounded(d_weights);
    if (sums_values()) gemm(rounded(weights), t.d_out, t.d_values);
    gemm(d_scores, keeps_queries() ? t.k : t.q, t.d_kept);
  }

  const GradientRecipe& r_;
  AttentionOperands o_;
  Tensor d_out_, divisors_, means_, d_kept_, d_values_;
  int dim_, value_dim_;
};

}  // namespace

Kernel GradientRecipe::build() const {
  constexpr std::array kNames{"queries", "keys", "values", "keys_and_values"};
  KernelBuilder kernel(std::string("gradient_of_") + kNames.at(of), {.fast_math = true});
  Gradients(kernel, *this).launch();
  return kernel.finish();
}

}  // namespace tilewright::ops
