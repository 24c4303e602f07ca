#include "tilewright/math.h"

#include <numbers>

#include "expr/node.h"
#include "support/check.h"

namespace tilewright {
namespace {

/// The type in which the functions of `x` give their results.
Type result_type(const Expr& x) { return exp(x).type(); }

}  // namespace

Expr exp10(const Expr& x) { return pow(10, x); }

Expr log10(const Expr& x) {
  return cast(result_type(x), log(cast(f64, x)) * make_float(f64, std::numbers::log10e));
}

Expr tan(const Expr& x) {
  const Expr wide = x.type() == f64 ? x : cast(f32, x);
  return cast(result_type(x), sin(wide) / cos(wide));
}

Expr fmod(const Expr& x, const Expr& y) {
  const Type type = (x + y).type();
  if (!type.is_float()) return trunc_mod(x, y);
  if (type == f64) throw CompileError(Loc::unknown(), "fmod is not supported on float64");
  const Expr dividend = cast(f64, cast(type, x));
  const Expr divisor = cast(f64, cast(type, y));
  // A quotient of 29 bits times a divisor of 24 is an exact `f64`.
  Expr rest = dividend;
  for (const Expr& step : {divisor * 0x1p29, divisor}) rest = rest - trunc(rest / step) * step;
  return cast(type, select(abs(dividend) < abs(divisor), dividend, copysign(rest, dividend)));
}

}  // namespace tilewright
