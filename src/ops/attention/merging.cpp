#include "ops/attention/merging.h"

#include <cmath>
#include <numbers>

namespace tilewright::ops {

Expr slope_for(const Expr& gain) {
  // Masked scores are infinite, so it must not be zero.
  const Expr exact = gain * std::numbers::log2e;
  return select(exact < 0x1p-126, 0x1p-126, exact);
}

Expr checked_descale(const Expr& given) {
  const Expr descale = let("descale", given);
  return select(descale < 0, NAN, descale);
}

Expr normaliser(const Expr& top, const Expr& sum, const std::optional<Expr>& sink) {
  return select(sum == 0, 0.0, 1.0 / (sink ? sum + exp2(*sink - top) : sum));
}

Expr log_sum_exp(const Expr& top, const Expr& sum) {
  return select(sum == 0, -infinity(f32), (top + log2(sum)) * std::numbers::ln2);
}

void merge(const PartialResults& parts, const std::optional<Expr>& sink,
           const std::function<Element(const Expr&)>& out, const Element& lse) {
  const int at_once = parts.columns > 256 ? 4 : 16;  // So that a thread has 16 loads in flight.
  const Tile terms = fragment("terms", f32, {parts.most});
  const Tile shares = shared("shares", f32, {parts.most});
  const Tile top = fragment("top", f32, {1});
  const Tile sum = fragment("sum", f32, {1});
  const Tile total = fragment("total", f32, {parts.columns});
  for (const Expr& s : parallel(parts.most))
    terms(s) = select(parts.sum(s) != 0, parts.top(s), min_value(f32));
  reduce_max(terms, top);
  for (const Expr& s : parallel(parts.most)) {
    const Expr share = let("share", exp2(terms(s) - top(0)));
    shares(s) = share;
    terms(s) = share * parts.sum(s);
  }
  reduce_sum(terms, sum);

  clear(total);
  for (const Expr& first : serial(0, parts.count, at_once)) {
    for (const Expr& d : parallel(parts.columns)) {
      for (const Expr& s : unrolled(at_once))
        total(d) += shares((first + s) % parts.most) * parts.total(first + s, d);
    }
  }
  for (const Expr& d : parallel(parts.columns))
    out(d) = total(d) * normaliser(top(0), sum(0), sink);
  for (const Expr& i : parallel(1)) lse = log_sum_exp(top(i), sum(i));
}

}  // namespace tilewright::ops
