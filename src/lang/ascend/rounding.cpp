#include "lang/ascend/rounding.h"

#include "expr/node.h"
#include "support/check.h"

namespace tilewright::ascend {
namespace {

/// `x` in a float type that rounds to any narrower one as `x` itself does.
Expr widened(const Expr& x) {
  const Type type = x.type();
  if (type.is_float()) return type == f64 ? x : cast(f32, x);
  if (type.bits < 64) return cast(f64, x);
  // The bits that `f64` has no room for become one.
  const Expr lost = make_int(type, 0x7FF);
  const Expr sticky = (x & ~lost) | (((x & lost) + lost) & make_int(type, 0x800));
  return cast(f64, select(abs(cast(f64, x)) < cast(f64, 0x1p53), x, sticky));
}

/// Each direction chooses between the two neighbours of `x`, whose bits differ by one.
Expr between_neighbours(Type type, const Expr& x, Rounding rounding) {
  const Type bits{Type::UInt, type.bits};
  const Expr wide = widened(x);
  const auto magnitude = [&](const Expr& code) {
    return abs(cast(wide.type(), reinterpret(type, cast(bits, code))));
  };
  const Expr nearest = cast(u32, reinterpret(bits, cast(type, wide)));
  const Expr inner = nearest - cast(u32, magnitude(nearest) > abs(wide));
  const Expr is_inexact = magnitude(inner) < abs(wide);
  const auto code = [&] {
    switch (rounding) {
      case Rounding::Down: return inner + cast(u32, is_inexact && wide < 0);
      case Rounding::Up: return inner + cast(u32, is_inexact && wide > 0);
      case Rounding::Odd: return inner | cast(u32, is_inexact);
      case Rounding::Away: {
        const Expr outer = inner + make_int(u32, 1);
        return select(abs(wide) - magnitude(inner) == magnitude(outer) - abs(wide), outer, nearest);
      }
      default: return inner;
    }
  };
  return reinterpret(type, cast(bits, code()));
}

}  // namespace

Expr round_to_whole(const Expr& x, Rounding rounding) {
  const Expr wide = widened(x);
  const Expr whole = trunc(wide);
  const Expr further = whole + copysign(cast(wide.type(), 1), wide);
  switch (rounding) {
    case Rounding::Even: return round(wide);
    case Rounding::Away: return select(abs(wide - whole) >= 0.5, further, whole);
    case Rounding::Down: return floor(wide);
    case Rounding::Up: return ceil(wide);
    case Rounding::Odd:
      return select(whole != wide && trunc(whole * 0.5) * 2 == whole, further, whole);
    default: return whole;
  }
}

Expr convert(Type type, const Expr& x, Rounding rounding, const Loc& loc) {
  const Type from = x.type();
  if (type.is_bool() || from.is_bool() || from == type) return cast(type, x);
  if (type.is_integer()) {
    if (from.is_integer()) return cast(type, x);
    if (type.bits >= 32) return cast(type, round_to_whole(x, rounding));
    return cast(type, clamp(cast(i32, round_to_whole(x, rounding)), cast(i32, min_value(type)),
                            cast(i32, max_value(type))));
  }
  if (rounding == Rounding::Even || (from.is_float() && from.bits < type.bits) || type == f64)
    return cast(type, x);
  if (type.bits < 16)
    throw CompileError(loc, format("a cast to {} can only round to even", type.name()));
  return between_neighbours(type, x, rounding);
}

}  // namespace tilewright::ascend
