#include "ops/attention/softmax.h"

#include "ops/attention/ring.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

/// FP8 weights reach 256, so that they keep keys down to 2^-18 of the peak.
constexpr double kFp8Offset = 8;
/// Up to this, a rounded logit is off by less than 2^-12.
constexpr double kLargestRoundedLogit = 4096;

}  // namespace

Tile of_lanes(const std::string& name, int rows, Type type) {
  Tile tile = fragment(name, type, {rows, 4});
  place_elements(tile, [](const std::vector<Expr>& at, const Expr& /*copy*/) {
    return at[0] / 16 * kWarpSize + at[0] % 8 * 4 + at[1];
  });
  return tile;
}

void reduce_in_lanes(const Tile& from, const Tile& to, Expr (*combine)(const Expr&, const Expr&)) {
  for (auto [i, lane] : parallel(to.shape()[0], 4)) {
    std::array<Expr, 2> chains{from(i, 2 * lane), from(i, 2 * lane + 1)};
    for (int left = 8; left < *from.shape()[1].as_int(); left += 8) {
      for (int c = 0; c < 2; ++c)
        chains.at(c) = combine(chains.at(c), from(i, left + 2 * lane + c));
    }
    to(i, lane) = combine(chains[0], chains[1]);
  }
}

Expr in_any_lane(int rows, const std::function<Expr(const Expr&, const Expr&)>& holds) {
  const Element found = var("found", boolean, false);
  for (auto [i, lane] : parallel(rows, 4)) found = found | holds(i, lane);
  return ballot(found) != 0;
}

PlainSoftmax::PlainSoftmax(int rows, int keys, Expr slope)
    : scores(fragment("scores", f32, {rows, keys})),
      sum(fragment("sum", f32, {rows})),
      slope_(std::move(slope)),
      peak_(fragment("peak", f32, {rows})) {
  clear(sum);
  fill(peak_, min_value(f32));
}

void PlainSoftmax::weigh(const Tile& weights, const Tile& total) const {
  const Expr& rows = sum.shape()[0];
  const Tile decay = fragment("decay", f32, {rows});
  const Tile part = fragment("part", f32, {rows});
  copy(peak_, decay);
  reduce_max(scores, peak_, {.clear = false});
  for (const Expr& i : parallel(rows)) decay(i) = exp2((decay(i) - peak_(i)) * slope_);
  for (auto [i, j] : parallel(rows, scores.shape()[1]))
    scores(i, j) = exp2((scores(i, j) - peak_(i)) * slope_);
  reduce_sum(scores, part);
  for (const Expr& i : parallel(rows)) sum(i) = sum(i) * decay(i) + part(i);
  copy(scores, weights);
  for (auto [i, d] : parallel(rows, total.shape()[1])) total(i, d) *= decay(i);
}

const Tile& PlainSoftmax::finish() const {
  for (const Expr& i : parallel(peak_.shape()[0])) peak_(i) *= slope_;
  return peak_;
}

RunningSoftmax::RunningSoftmax(int rows, int keys, Type of_weights)
    : scores(fragment("scores", f32, {rows, keys})),
      weights(fragment("weights", of_weights, {rows, keys})),
      decay(fragment("decay", f32, {rows})),
      rows_(rows),
      keys_(keys),
      offset_(of_weights.bits == 8 ? kFp8Offset : 0),
      slope_(var("slope", f32)),
      exponentials_(fragment("exponentials", f32, {rows, keys})),
      peak_(fragment("peak", f32, {rows})),
      aimed_(fragment("aimed", f32, {rows})),
      shift_(fragment("shift", f32, {rows})),
      parts_(of_lanes("parts", rows)),
      sums_(of_lanes("sums", rows)) {}

void RunningSoftmax::reset(const Expr& slope) const {
  slope_ = slope;
  fill(peak_, min_value(f32));
  clear(sums_);
}

void RunningSoftmax::follow() const {
  reduce_in_lanes(scores, parts_, max);
  copy(peak_, decay);
  reduce_max(parts_, peak_, {.clear = false});
  for (const Expr& i : parallel(rows_)) decay(i) = exp2((decay(i) - peak_(i)) * slope_);
  for (auto [i, lane] : parallel(rows_, 4)) sums_(i, lane) *= decay(i);
  for (const Expr& i : parallel(rows_)) {
    const Expr logit = peak_(i) * slope_;
    aimed_(i) = select(abs(logit) < kLargestRoundedLogit, offset_ - logit, infinity(f32));
  }
  copy(aimed_, shift_);
  const auto is_large = [&](const Expr& i, const Expr& /*lane*/) { return is_inf(shift_(i)); };
  for (Taken _ : when(in_any_lane(rows_, is_large))) {
    for (auto [i, j] : parallel(rows_, keys_)) scores(i, j) -= peak_(i);
    fill(shift_, offset_);
  }
}

void RunningSoftmax::exponentiate(int first, int end) const {
  for (auto [i, j] : parallel(rows_, keys_)) {
    for (Taken _ : when(j / 8 >= first / 8 && j / 8 < end / 8))
      exponentials_(i, j) = exp2(fma(scores(i, j), slope_, shift_(i)));
  }
}

void RunningSoftmax::round() const {
  for (auto [i, k] : parallel(rows_, keys_))
    weights(i, k) = exponentials_(i, weights.type().bits == 8 ? key_in_place(k) : k);
  reduce_in_lanes(exponentials_, parts_, [](const Expr& a, const Expr& b) { return a + b; });
}

void RunningSoftmax::weigh() const {
  follow();
  exponentiate(0, keys_);
  round();
  copy(aimed_, shift_);
}

Expr RunningSoftmax::overflows() const {
  const double most = weights.type() == f16 ? 0x1p15 : 0x1p40;
  return in_any_lane(rows_,
                     [&](const Expr& i, const Expr& lane) { return !(parts_(i, lane) < most); });
}

void RunningSoftmax::accept() const {
  for (auto [i, lane] : parallel(rows_, 4)) sums_(i, lane) += parts_(i, lane);
}

std::pair<Tile, Tile> RunningSoftmax::totals() const {
  const Tile top = fragment("top", f32, {rows_});
  const Tile sum = fragment("sum", f32, {rows_});
  for (const Expr& i : parallel(rows_)) top(i) = peak_(i) * slope_;
  reduce_sum(sums_, sum);
  for (const Expr& i : parallel(rows_)) sum(i) *= unit();
  return {top, sum};
}

}  // namespace tilewright::ops
