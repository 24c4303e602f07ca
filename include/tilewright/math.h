// Functions that are composed of the operations in expr.h.
#pragma once

#include "tilewright/expr.h"

namespace tilewright {

Expr exp10(const Expr& x);
/// Computes in `f64`, so that a power of ten of a narrower type gives a whole number.
Expr log10(const Expr& x);
Expr tan(const Expr& x);
/// The remainder that has the sign of `x`. Of floats it is exact while |x / y| < 2^58, and there is
/// none of `f64`.
Expr fmod(const Expr& x, const Expr& y);

}  // namespace tilewright
