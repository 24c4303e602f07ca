// A block has a row. It finds both the least weight that `top_p` keeps and the drawn token by
// bisection, over sums that are always taken in one order, and so cannot contradict each other.
#include <cmath>

#include "ops/parameters.h"
#include "ops/selection/top_k.h"
#include "ops/tensors.h"
#include "support/check.h"

namespace tilewright::ops {
namespace {

constexpr int kThreads = 1024, kAtOnce = 4 * kThreads;

struct SampleRecipe {
  Type type;
  bool draws, has_candidates, has_top_p;

  Kernel build() const;
  bool operator==(const SampleRecipe&) const = default;
};

class Sampler {
 public:
  Sampler(KernelBuilder& kernel, const SampleRecipe& recipe)
      : r_(recipe),
        rows_(kernel.dynamic("rows")),
        logits_(declare_rows(kernel, "logits", r_.type, rows_, kernel.dynamic("tokens"))),
        count_(r_.has_candidates ? kernel.dynamic("count") : logits_.shape()[1]),
        candidates_(kernel.input("candidates", i32, {rows_, count_})),
        draws_(kernel.input("draws", f32, {rows_})),
        weights_(kernel.input("weights", f32, {rows_, count_})),
        temperature_(kernel.scalar("temperature", f32)),
        top_p_(kernel.scalar("top_p", f32)),
        out_(kernel.input("out", i32, {rows_})) {}

  void launch() const {
    launch_dependent(rows_, kThreads, [&](const Expr& row) {
      const Expr peak =
          fold(max, reduce_max, -infinity(f32), [&](const Expr& j) { return logit(row, j); });
      const Expr chosen =
          r_.draws ? draw(row, peak) : fold(min, reduce_min, INT32_MAX, [&](const Expr& j) {
            return select(logit(row, j) == peak, j, INT32_MAX);
          });
      for (const Expr& i : parallel(1))
        out_(row + i) = select(peak > -infinity(f32), token(row, chosen), -1);
    });
  }

 private:
  using Term = std::function<Expr(const Expr& j)>;
  using Reduce = void(const Part&, const Part&, ReduceOptions, const Loc&);

  Expr token(const Expr& row, const Expr& j) const {
    return r_.has_candidates ? Expr(candidates_(row, j)) : j;
  }
  Expr logit(const Expr& row, const Expr& j) const {
    const Expr own = token(row, j);
    const Expr value = cast(f32, logits_(row, own));
    return select(own >= 0 && !is_nan(value), value, -infinity(f32));
  }

  Expr fold(Expr (*combine)(const Expr&, const Expr&), Reduce reduce, const Expr& neutral,
            const Term& term) const {
    const Tile parts = fragment("parts", neutral.type(), {kAtOnce});
    const Tile whole = fragment("whole", neutral.type(), {1});
    fill(parts, neutral);
    for (const Expr& first : serial(0, count_, kAtOnce)) {
      for (const Expr& j : parallel(kAtOnce))
        parts(j) = combine(parts(j), select(first + j < count_, term(first + j), neutral));
    }
    reduce(parts, whole, {}, {});
    return let("whole", whole(0));
  }
  Expr sum(const Term& term) const {
    return fold([](const Expr& a, const Expr& b) { return a + b; }, reduce_sum, cast(f32, 0), term);
  }

  /// The greatest number up to `most` for which a condition holds. It does for 0, and up to there.
  static Expr bisect(const Expr& most, const std::function<Expr(const Expr&)>& holds) {
    const Element low = var("low", i32);
    const Element high = var("high", i32, most);
    for (Taken _ : repeat_while(low < high)) {
      const Expr middle = let("middle", high - (high - low) / 2);
      const Expr is_low = let("is_low", holds(middle));
      low = select(is_low, middle, low);
      high = select(is_low, high, middle - 1);
    }
    return let("found", low);
  }

  Expr draw(const Expr& row, const Expr& peak) const {
    for (const Expr& first : serial(0, count_, kAtOnce)) {
      for (const Expr& j : parallel(kAtOnce)) {
        const Expr own = let("logit", logit(row, first + j));
        weights_(row, first + j) = select(own == peak, 1.0, exp((own - peak) / temperature_));
      }
    }
    const auto mass = [&](const Expr& least, const Expr& end) {
      return sum([&](const Expr& j) {
        return weights_(row, j) * cast(f32, (weights_(row, j) >= least) & (j < end));
      });
    };
    Expr least = 0.0;
    if (r_.has_top_p) {
      const Expr wanted = let("wanted", top_p_ * mass(least, count_));
      const auto is_enough = [&](const Expr& bits) {
        return mass(reinterpret(f32, bits), count_) >= wanted;
      };
      least = reinterpret(f32, bisect(std::bit_cast<int32_t>(1.0F), is_enough));
    }
    const Expr total = mass(least, count_);
    const Expr below_total = reinterpret(f32, reinterpret(i32, total) - 1);
    const Expr point =
        let("point", min(select(draws_(row) > 0, draws_(row), 0.0) * total, below_total));
    return bisect(count_ - 1, [&](const Expr& end) { return mass(least, end) <= point; });
  }

  const SampleRecipe& r_;
  Expr rows_;
  Tensor logits_;
  Expr count_;
  Tensor candidates_, draws_, weights_;
  Expr temperature_, top_p_;
  Tensor out_;
};

Kernel SampleRecipe::build() const {
  KernelBuilder kernel("sample");
  Sampler(kernel, *this).launch();
  return kernel.finish();
}

}  // namespace

Array sample(const TensorView& logits, const MaybeTensor& draws, const SampleOptions& options,
             const LaunchOptions& launch, const Loc& loc) {
  Call call("sample", logits, launch, loc);
  if (logits.shape.size() < 2) expect_rank(call, "logits", logits, 2, "rows x tokens");
  const Strided rows = call.rows("logits", logits, kFloats);
  call.expect_not_negative("temperature", options.temperature);
  call.expect_within("top_k", options.top_k.value_or(1), 1, kLongestSide);
  if (!(options.top_p > 0 && options.top_p <= 1))
    call.refuse(format("`top_p` must be above 0 and at most 1, but is {}", options.top_p));
  Strided uniform;
  if (draws) {
    call.expect_shape("draws", *draws, rows_of(logits), "one for each row");
    uniform = call.dense(call.matrix("draws", *draws, std::array{f32}));
  } else if (options.temperature > 0) {
    call.refuse("`draws` are needed unless `temperature` is 0");
  }
  Array result = call.output(i32, rows_of(logits));
  if (rows.rows() == 0) return result;

  // A temperature that rounds to zero leaves no choice either.
  const bool is_random = static_cast<float>(options.temperature) > 0;
  Strided candidates;
  if (is_random && options.top_k.value_or(rows.columns()) < rows.columns()) {
    candidates = call.workspace(i32, rows.rows(), *options.top_k);
    select_top(call, rows, {call, {}, rows_of(logits)}, candidates);
  }
  const int64_t count = (candidates.is_absent() ? rows : candidates).columns();
  const Strided weights = is_random ? call.workspace(f32, rows.rows(), count) : Strided();
  call.launch(
      SampleRecipe{rows.type, is_random, !candidates.is_absent(), is_random && options.top_p < 1},
      {rows, candidates, is_random ? uniform.flat() : Strided(), weights, options.temperature,
       options.top_p, as_matrix(result).flat()});
  return result;
}

}  // namespace tilewright::ops
