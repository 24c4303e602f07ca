#include "ops/hyper/split_kernels.h"

#include "ops/parameters.h"
#include "tilewright/math.h"

namespace tilewright::ops {
namespace {

enum Axis : uint8_t { kRows, kColumns };

/// C x C variables of one token.
class Square {
 public:
  Square(const std::string& name, int size, const std::function<Expr(int place)>& initial)
      : size_(size) {
    for (int place = 0; place < size * size; ++place)
      elements_.push_back(var(name, f32, initial(place)));
  }

  int size() const { return size_; }
  const Element& operator[](int place) const { return elements_[place]; }
  /// Element `k` of a row or a column.
  const Element& at(Axis axis, int line, int k) const {
    return elements_[axis == kRows ? line * size_ + k : k * size_ + line];
  }
  Expr sum(Axis axis, int line) const {
    Expr total = at(axis, line, 0);
    for (int k = 1; k < size_; ++k) total = total + at(axis, line, k);
    return total;
  }
  Expr dot(const Square& other, Axis axis, int line) const {
    Expr total = at(axis, line, 0) * other.at(axis, line, 0);
    for (int k = 1; k < size_; ++k) total = total + at(axis, line, k) * other.at(axis, line, k);
    return let("dot", total);
  }
  void multiply(Axis axis, int line, const Expr& by) const {
    const Expr factor = let("factor", by);
    for (int k = 0; k < size_; ++k) at(axis, line, k) *= factor;
  }

 private:
  int size_;
  std::vector<Element> elements_;
};

/// The iteration that makes one token's `comb`.
class Sinkhorn {
 public:
  /// Is told each divisor, with its number.
  using Note = std::function<void(const Expr& number, const Expr& divisor)>;

  Sinkhorn(int streams, const SplitParameters& p, std::function<Expr(int)> logit)
      : streams_(streams), p_(p), logit_(std::move(logit)) {}

  Square softmax() const {
    const Square y("y", streams_, [&](int place) { return logit_(2 * streams_ + place); });
    for (int i = 0; i < streams_; ++i) {
      Expr largest = y.at(kRows, i, 0);
      for (int j = 1; j < streams_; ++j) largest = max(largest, y.at(kRows, i, j));
      largest = let("largest", largest);
      for (int j = 0; j < streams_; ++j) y.at(kRows, i, j) = exp(y.at(kRows, i, j) - largest);
      y.multiply(kRows, i, fast_rcp(y.sum(kRows, i)));
    }
    return y;
  }

  Square comb(const Note& note = {}) const {
    const Square y = softmax();
    for (int place = 0; place < streams_ * streams_; ++place) y[place] += p_.eps;
    const auto divide = [&](Axis axis, const Expr& step) {
      for (int line = 0; line < streams_; ++line) {
        const Expr divisor = let("divisor", y.sum(axis, line) + p_.eps);
        if (note) note(step * streams_ + line, divisor);
        y.multiply(axis, line, fast_rcp(divisor));
      }
    };
    divide(kColumns, 0);
    for (const Expr& round : serial(p_.iterations - 1)) {
      divide(kRows, 2 * round + 1);
      divide(kColumns, 2 * round + 2);
    }
    return y;
  }

  /// Turns the gradient of `comb` into that of its logits. Only the divisors are kept on the way
  /// forward: multiplying by them gives each earlier matrix again.
  void differentiate_comb(const Square& g, const Tensor& divisors, const Expr& token) const {
    const Square y =
        comb([&](const Expr& number, const Expr& divisor) { divisors(token, number) = divisor; });
    const auto undo = [&](Axis axis, const Expr& step) {
      for (int line = 0; line < streams_; ++line) {
        const Expr divisor = let("divisor", divisors(token, step * streams_ + line));
        const Expr along = g.dot(y, axis, line);
        for (int k = 0; k < streams_; ++k) g.at(axis, line, k) -= along;
        g.multiply(axis, line, fast_rcp(divisor));
        y.multiply(axis, line, divisor);
      }
    };
    for (const Expr& undone : serial(p_.iterations - 1)) {
      undo(kColumns, 2 * (p_.iterations - undone) - 2);
      undo(kRows, 2 * (p_.iterations - undone) - 3);
    }
    undo(kColumns, 0);
    const Square first = softmax();
    for (int i = 0; i < streams_; ++i) {
      const Expr along = g.dot(first, kRows, i);
      for (int j = 0; j < streams_; ++j)
        g.at(kRows, i, j) = first.at(kRows, i, j) * (g.at(kRows, i, j) - along);
    }
  }

 private:
  int streams_;
  const SplitParameters& p_;
  std::function<Expr(int)> logit_;
};

/// Tokens x sums, from the parts in order.
Tile add_parts(const Tensor& parts, int tokens, const std::function<Expr(const Expr&)>& token) {
  const Expr& count = parts.shape()[1];
  const int64_t at_once = count.as_int().value_or(16);
  const Tile totals = shared("totals", f32, {tokens, parts.shape()[2]});
  const Tile sums = fragment("sums", f32, totals.shape());
  clear(sums);
  for (const Expr& first : serial(0, count, at_once)) {
    for (auto [i, n] : parallel(tokens, parts.shape()[2])) {
      // A load that might be out of bounds would wait for the one before it.
      const auto within = [](const Expr& index, const Expr& extent) {
        const Expr own = computed_once("own", min(index, extent - 1));
        assume(own >= 0 && own < extent);
        return own;
      };
      const Expr& end = parts.shape()[0];
      const Expr row = within(select(token(i) < end, token(i), token(0)), end);
      for (int part = 0; part < at_once; ++part) {
        const Expr term = let("term", parts(row, within(first + part, count), n));
        sums(i, n) += select(first + part < count, term, 0.0);
      }
    }
  }
  copy(sums, totals);
  sync_threads();
  return totals;
}

void store_row(const Tensor& to, const Expr& row, const std::function<Expr(int)>& value) {
  const auto columns = static_cast<int>(*to.shape()[1].as_int());
  const Tile held = local("row", f32, {columns});
  for (int n = 0; n < columns; ++n) held(n) = value(n);
  for (const Expr& n : vectorized(columns)) to(row, n) = held(n);
}

}  // namespace

SplitParameters::SplitParameters(KernelBuilder& kernel, const Mixes& mixes)
    : streams(mixes.streams),
      scale(kernel.input("scale", f32, {mixes.parts()})),
      base(kernel.input("base", f32, {mixes.count()})),
      iterations(kernel.scalar("iterations", i32)),
      eps(kernel.scalar("eps", f32)),
      post_factor(kernel.scalar("post_factor", f32)) {}

Expr SplitParameters::logit(const Expr& n, const Expr& mix) const {
  return fma(mix, scale(min(n / streams, 2)), base(n));
}

Expr SplitParameters::pre(const Expr& logit) const { return sigmoid(logit) + eps; }

Expr norm_factor(const Expr& squares, const Expr& columns, const Expr& eps) {
  return rsqrt(squares / cast(f32, columns) + eps);
}

SplitResults::SplitResults(KernelBuilder& kernel, const Mixes& mixes)
    : mixes(kernel.input("mixes", f32, {kernel.dynamic("tokens"), mixes.count()})),
      pre(kernel.input("pre", f32, {kernel.dynamic("tokens"), mixes.streams})),
      post(kernel.input("post", f32, pre.shape())),
      comb(kernel.input("comb", f32, {kernel.dynamic("tokens"), mixes.streams * mixes.streams})) {}

TokenSums::TokenSums(KernelBuilder& kernel, const Mixes& mixes, const Expr& part_count)
    : parts(
          kernel.input("parts", f32, {kernel.dynamic("tokens"), part_count, mixes.sum_columns()})),
      columns(kernel.scalar("columns", i32)),
      norm_eps(kernel.scalar("norm_eps", f32)) {}

void split_tokens(const Mixes& mixes, const SplitParameters& p, const SplitResults& results,
                  const std::optional<TokenSums>& sums, int count,
                  const std::function<Expr(const Expr&)>& token) {
  const int streams = mixes.streams;
  const std::optional<Tile> totals =
      sums ? std::optional(add_parts(sums->parts, count, token)) : std::nullopt;
  for (const Expr& i : parallel(count)) {
    const Expr own = computed_once("token", token(i));
    for (Taken _ : when(own >= 0 && own < results.pre.shape()[0])) {
      Expr factor;
      if (totals)
        factor = let("factor", norm_factor((*totals)(i, 0), sums->columns, sums->norm_eps));
      std::vector<Expr> values;
      std::vector<Expr> logits;
      for (int n = 0; n < mixes.count(); ++n) {
        values.push_back(let("mix", totals ? (*totals)(i, 1 + n) * factor : results.mixes(own, n)));
        logits.push_back(let("logit", p.logit(n, values.back())));
      }
      if (totals) store_row(results.mixes, own, [&](int n) { return values[n]; });
      store_row(results.pre, own, [&](int n) { return p.pre(logits[n]); });
      if (mixes.is_last_step) continue;
      store_row(results.post, own,
                [&](int n) { return p.post_factor * sigmoid(logits[streams + n]); });
      const Square y = Sinkhorn(streams, p, [&](int n) { return logits[n]; }).comb();
      store_row(results.comb, own, [&](int place) { return y[place]; });
    }
  }
}

Kernel SplitRecipe::build() const {
  // Few tokens to a block, so that the loads of all their sums are in flight together.
  constexpr int kTokens = 8;
  KernelBuilder kernel(adds_sums ? "mhc_split_sums" : "hc_split_sinkhorn");
  const SplitParameters p(kernel, mixes);
  const SplitResults results(kernel, mixes);
  std::optional<TokenSums> sums;
  if (adds_sums) sums.emplace(kernel, mixes, kernel.dynamic("part_count"));
  launch_dependent(ceil_div(results.pre.shape()[0], kTokens), 256, [&](const Expr& block) {
    split_tokens(mixes, p, results, sums, kTokens,
                 [&](const Expr& i) { return block * kTokens + i; });
  });
  return kernel.finish();
}

Kernel SplitBackwardRecipe::build() const {
  const int count = mixes.streams;
  KernelBuilder kernel("hc_split_sinkhorn_backward");
  const SplitParameters p(kernel, mixes);
  const Expr tokens = kernel.dynamic("tokens");
  const Expr blocks = ceil_div(tokens, kTokens);
  const Tensor all_mixes = kernel.input("mixes", f32, {tokens, mixes.count()});
  const Tensor d_pre = kernel.input("d_pre", f32, {tokens, count});
  const Tensor d_post = kernel.input("d_post", f32, {tokens, count});
  const Tensor d_comb = kernel.input("d_comb", f32, {tokens, count * count});
  const Tensor divisors = kernel.input("divisors", f32, {tokens, kernel.dynamic("divisions")});
  const Tensor d_mixes = kernel.input("d_mixes", f32, {tokens, mixes.count()});
  const Tensor d_scale = kernel.input("d_scale", f32, {blocks, mixes.parts()});
  const Tensor d_base = kernel.input("d_base", f32, {blocks, mixes.count()});

  const auto gradients_of_logits = [&](const Expr& token) {
    const auto logit = [&](int n) { return p.logit(n, all_mixes(token, n)); };
    const auto slope = [&](int n) { return sigmoid(logit(n)) * sigmoid(-logit(n)); };
    std::vector<Expr> dz(mixes.count(), 0.0);
    for (int i = 0; i < count; ++i) {
      if (has_pre) dz[i] = let("dz", d_pre(token, i) * slope(i));
      if (has_post) dz[count + i] = let("dz", p.post_factor * d_post(token, i) * slope(count + i));
    }
    if (!has_comb) return dz;
    const Square g("g", count, [&](int place) { return d_comb(token, place); });
    Sinkhorn(count, p, logit).differentiate_comb(g, divisors, token);
    for (int place = 0; place < count * count; ++place) dz[2 * count + place] = g[place];
    return dz;
  };
  launch_dependent(blocks, kTokens, [&](const Expr& block) {
    const Tile to_scale = shared("to_scale", f32, {kTokens, mixes.parts()});
    const Tile to_base = shared("to_base", f32, {kTokens, mixes.count()});
    clear(to_scale);
    clear(to_base);
    for (const Expr& i : parallel(kTokens)) {
      const Expr token = block * kTokens + i;
      for (Taken _ : when(token < tokens)) {
        const std::vector<Expr> dz = gradients_of_logits(token);
        for (int n = 0; n < mixes.count(); ++n) {
          d_mixes(token, n) = dz[n] * p.scale(mixes.part_of(n));
          to_scale(i, mixes.part_of(n)) += dz[n] * all_mixes(token, n);
          to_base(i, n) = dz[n];
        }
      }
    }
    for (const auto& [terms, sums] : {std::pair(to_scale, d_scale), std::pair(to_base, d_base)}) {
      const Tile total = fragment("total", f32, {sums.shape()[1]});
      reduce_sum(terms, total, {.axis = 0});
      copy(total, sums.at(block, 0));
    }
  });
  return kernel.finish();
}

}  // namespace tilewright::ops
