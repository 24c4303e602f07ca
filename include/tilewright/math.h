// Functions that are composed of the operations in expr.h.
#pragma once

#include <array>

#include "tilewright/expr.h"

namespace tilewright {

Expr exp10(const Expr& x);
/// Computes in `f64`, so that a power of ten of a narrower type gives a whole number.
Expr log10(const Expr& x);
Expr tan(const Expr& x);
/// The remainder that has the sign of `x`. Of floats it is exact while |x / y| < 2^58, and there is
/// none of `f64`.
Expr fmod(const Expr& x, const Expr& y);

/// Each is rounded once, to nearest even: it is neither fused with its neighbours nor approximated
/// under fast math.
Expr ieee_add(const Expr& a, const Expr& b);
Expr ieee_mul(const Expr& a, const Expr& b);
Expr ieee_div(const Expr& a, const Expr& b);
Expr ieee_sqrt(const Expr& x);

/// The hardware's approximation, in `f32`, whether or not fast math is on.
Expr fast_rcp(const Expr& x);
/// To `f16` or `bf16`.
Expr cast_towards_zero(Type type, const Expr& x);

Expr count_leading_zeros(const Expr& x);
/// The place of the lowest set bit, counted from 1; or 0 if there is none.
Expr find_first_set(const Expr& x);
/// The high 32 bits of the product of two `u32`.
Expr multiply_high(const Expr& a, const Expr& b);
/// Byte `i` of the result is the one of the eight in `low` and `high` that bits `4 * i` to
/// `4 * i + 2` of `selector` name.
Expr permute_bytes(const Expr& low, const Expr& high, const Expr& selector);
/// `sum` plus the four products of the unsigned bytes of `a` with the signed bytes of `b`, as
/// `i32`. Some CPUs are quicker the fewer bits of `a` its masks and shifts leave.
Expr dot_bytes(const Expr& a, const Expr& b, const Expr& sum);
/// Replaces each of four bytes by the entry that its low four bits number.
Expr look_up_bytes(const Expr& indices, const std::array<uint8_t, 16>& table);

}  // namespace tilewright
