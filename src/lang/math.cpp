#include "tilewright/math.h"

#include <numbers>

#include <bit>

#include "expr/node.h"
#include "support/check.h"

namespace tilewright {
namespace {

/// The type in which the functions of `x` give their results.
Type result_type(const Expr& x) { return exp(x).type(); }

Expr floating(const Expr& x) {
  if (x.type().lanes != 1)
    throw CompileError(Loc::unknown(), format("this function does not take {}", x.type().name()));
  return cast(result_type(x), x);
}

/// The same bits, with no sign. The `|` refuses what is no integer.
Expr as_unsigned(const Expr& x) { return cast({Type::UInt, (x | 0).type().bits}, x); }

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

Expr ieee_add(const Expr& a, const Expr& b) {
  const Type type = floating(a + b).type();
  return fma(cast(type, a), make_float(type, 1), cast(type, b));
}

Expr ieee_mul(const Expr& a, const Expr& b) {
  const Type type = floating(a + b).type();
  return fma(cast(type, a), cast(type, b), make_float(type, -0.0));
}

Expr ieee_div(const Expr& a, const Expr& b) {
  const Type type = floating(a + b).type();
  return make_expr(Op::ExactDiv, type, {cast(type, a), cast(type, b)});
}

Expr ieee_sqrt(const Expr& x) { return make_expr(Op::ExactSqrt, result_type(x), {floating(x)}); }

Expr fast_rcp(const Expr& x) {
  return cast(result_type(x), make_expr(Op::FastRcp, f32, {cast(f32, x)}));
}

Expr cast_towards_zero(Type type, const Expr& x) {
  if (type != f16 && type != bf16)
    throw CompileError(Loc::unknown(), format("{} cannot be rounded towards zero", type.name()));
  const Expr nearest = cast(type, x);
  const Expr overshoots = abs(cast(floating(x).type(), nearest)) > abs(x);
  return reinterpret(type, reinterpret(u16, nearest) - cast(u16, overshoots));
}

Expr count_leading_zeros(const Expr& x) {
  // A double holds any 32 bits exactly, and its exponent is then the place of the highest.
  const auto length = [](const Expr& word) {
    const Expr exponent = cast(i32, reinterpret(u64, cast(f64, word)) >> make_int(u64, 52));
    return max(exponent - 1022, 0);
  };
  const Expr bits = as_unsigned(x);
  if (bits.type() != u64) return bits.type().bits - length(cast(u32, bits));
  const Expr high = cast(u32, bits >> make_int(u64, 32));
  return select(high != 0, 32 - length(high), 64 - length(cast(u32, bits)));
}

Expr find_first_set(const Expr& x) {
  const Expr bits = as_unsigned(x);
  return select(bits != 0, cast(i32, popcount(bits ^ (bits - make_int(bits.type(), 1)))), 0);
}

Expr multiply_high(const Expr& a, const Expr& b) {
  return cast(u32, cast(u64, cast(u32, a)) * cast(u64, cast(u32, b)) >> make_int(u64, 32));
}

Expr dot_bytes(const Expr& a, const Expr& b, const Expr& sum) {
  return make_expr(Op::DotU8I8, i32, {cast(i32, sum), cast(u32, a), cast(u32, b)});
}

Expr look_up_bytes(const Expr& indices, const std::array<uint8_t, 16>& table) {
  std::vector<Expr> args{cast(u32, indices) & make_int(u32, 0x0F0F0F0F)};
  for (const uint32_t word : std::bit_cast<std::array<uint32_t, 4>>(table))
    args.push_back(make_int(u32, word));
  const Expr lookup = make_expr(Op::LookUpBytes, u32, std::move(args));
  return lookup->args[0].as_int() ? by_permutations(lookup) : lookup;
}

Expr permute_bytes(const Expr& low, const Expr& high, const Expr& selector) {
  return fold(Op::PermuteBytes, u32,
              {cast(u32, low), cast(u32, high), cast(u32, selector) & 0x7777});
}

}  // namespace tilewright
