// The operators of the language: what they accept, and the type of what they give.
#include <cmath>
#include <limits>

#include "expr/node.h"
#include "support/check.h"
#include "support/formats.h"

namespace tilewright {
namespace {

[[noreturn]] void refuse(std::string_view message) { throw CompileError(Loc::unknown(), message); }

/// `tf32` only tells a gemm what to do; everywhere else it is `f32`.
Type computed(Type type) { return type == tf32 ? f32 : type; }

/// Of two floats, the one with the greater rank is the type of their sum.
int rank(Type type) {
  if (type.kind == Type::Float) return 100 + type.bits;
  return type.is_float() ? type.bits : 0;
}

Type common_type(const Expr& x, const Expr& y) {
  const Type a = computed(x.type());
  const Type b = computed(y.type());
  if (a == b) return a;
  if (a.is_float() || b.is_float()) {
    if (rank(a) == rank(b)) return f32;
    return rank(a) > rank(b) ? a : b;
  }
  if (a.is_bool() || b.is_bool()) return a.is_bool() ? b : a;
  if (a.bits != b.bits) return a.bits > b.bits ? a : b;
  return {Type::UInt, a.bits};
}

Expr binary(Op op, Type type, const Expr& a, const Expr& b) {
  if (type.lanes != 1) refuse(format("arithmetic on {} is not supported", type.name()));
  return fold(op, type, {cast(type, a), cast(type, b)});
}

/// Booleans are counted, not combined.
Type numeric(Type type) { return type.is_bool() ? i32 : computed(type); }

Expr arithmetic(Op op, const Expr& a, const Expr& b) {
  return binary(op, numeric(common_type(a, b)), a, b);
}

Type integral(std::string_view what, const Expr& a, const Expr& b) {
  for (const Expr& operand : {a, b}) {
    if (operand.type().is_float()) {
      refuse(
          format("{} needs integers, but `{}` is {}", what, operand.str(), operand.type().name()));
    }
  }
  return common_type(a, b);
}

Expr division(Op op, const Expr& a, const Expr& b) {
  const Type type = numeric(integral("integer division", a, b));
  if (is_const(b, 0)) refuse(format("`{}` is divided by zero", a.str()));
  return binary(op, type, a, b);
}

Expr comparison(Op op, const Expr& a, const Expr& b) {
  const Type type = common_type(a, b);
  return fold(op, boolean, {cast(type, a), cast(type, b)});
}

Type floating(Type type) { return type.is_float() ? computed(type) : f32; }

Expr math(Op op, const Expr& x) {
  const Type type = floating(x.type());
  return fold(op, type, {cast(type, x)});
}

Expr rounding(Op op, const Expr& x) { return x.type().is_float() ? math(op, x) : x; }

}  // namespace

Expr operator+(const Expr& a, const Expr& b) { return arithmetic(Op::Add, a, b); }
Expr operator-(const Expr& a, const Expr& b) { return arithmetic(Op::Sub, a, b); }
Expr operator*(const Expr& a, const Expr& b) {
  return common_type(a, b).is_bool() ? a && b : arithmetic(Op::Mul, a, b);
}
Expr operator/(const Expr& a, const Expr& b) {
  return common_type(a, b).is_float() ? arithmetic(Op::Div, a, b) : division(Op::FloorDiv, a, b);
}
Expr operator%(const Expr& a, const Expr& b) { return division(Op::FloorMod, a, b); }
Expr operator-(const Expr& a) {
  const Type type = numeric(a.type());
  if (a->op == Op::Const && type == f32) return -a->real;
  return fold(Op::Neg, type, {cast(type, a)});
}
Expr trunc_div(const Expr& a, const Expr& b) { return division(Op::TruncDiv, a, b); }
Expr trunc_mod(const Expr& a, const Expr& b) { return division(Op::TruncMod, a, b); }

Expr ceil_div(const Expr& a, const Expr& b) {
  const Type type = numeric(integral("a ceiling division", a, b));
  const Expr one = make_int(type, 1);
  if (a.as_int() && b.as_int() && type.is_signed_integer()) return -(-a / b);
  if (b.as_int() > 0 || !type.is_signed_integer()) return (a + (b - one)) / b;
  return (a + b - select(b > 0, one, -one)) / b;
}

Expr operator&(const Expr& a, const Expr& b) {
  return binary(Op::And, integral("`&`", a, b), a, b);
}
Expr operator|(const Expr& a, const Expr& b) { return binary(Op::Or, integral("`|`", a, b), a, b); }
Expr operator^(const Expr& a, const Expr& b) {
  return binary(Op::Xor, integral("`^`", a, b), a, b);
}
Expr operator~(const Expr& a) { return fold(Op::Not, integral("`~`", a, a), {a}); }
Expr operator<<(const Expr& a, const Expr& b) {
  return binary(Op::Shl, numeric(integral("`<<`", a, b)), a, b);
}
Expr operator>>(const Expr& a, const Expr& b) {
  return binary(Op::Shr, numeric(integral("`>>`", a, b)), a, b);
}
Expr popcount(const Expr& a) {
  const Type type = numeric(integral("popcount", a, a));
  return fold(Op::Popcount, type, {cast(type, a)});
}

Expr operator==(const Expr& a, const Expr& b) { return comparison(Op::Eq, a, b); }
Expr operator!=(const Expr& a, const Expr& b) { return comparison(Op::Ne, a, b); }
Expr operator<(const Expr& a, const Expr& b) { return comparison(Op::Lt, a, b); }
Expr operator<=(const Expr& a, const Expr& b) { return comparison(Op::Le, a, b); }
Expr operator>(const Expr& a, const Expr& b) { return comparison(Op::Lt, b, a); }
Expr operator>=(const Expr& a, const Expr& b) { return comparison(Op::Le, b, a); }
Expr operator&&(const Expr& a, const Expr& b) { return binary(Op::And, boolean, a, b); }
Expr operator||(const Expr& a, const Expr& b) { return binary(Op::Or, boolean, a, b); }
Expr operator!(const Expr& a) { return fold(Op::Not, boolean, {cast(boolean, a)}); }

Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  const Type type = common_type(if_true, if_false);
  return fold(Op::Select, type,
              {cast(boolean, condition), cast(type, if_true), cast(type, if_false)});
}

Expr cast(Type type, const Expr& value) {
  const Type from = value.type();
  if (from == type) return value;
  if (from.lanes != 1 || type.lanes != 1) {
    refuse(format("{} cannot be cast to {}", from.name(), type.name()));
  }
  if (type.is_bool()) return value != make_zero(from);
  if (computed(from) == computed(type)) return fold(Op::Reinterpret, type, {value});
  return fold(Op::Cast, type, {value});
}

Expr reinterpret(Type type, const Expr& value) {
  if (type.total_bits() != value.type().total_bits()) {
    refuse(format("`{}` is {}, and its {} bits cannot be reinterpreted as the {} of {}",
                  value.str(), value.type().name(), value.type().total_bits(), type.total_bits(),
                  type.name()));
  }
  if (type.is_bool()) return cast(type, reinterpret(u8, value));
  return fold(Op::Reinterpret, type, {value});
}

Expr infinity(Type type) {
  if (!type.is_float()) refuse(format("{} has no infinity", type.name()));
  return make_float(type, std::numeric_limits<double>::infinity());
}

Expr max_value(Type type) {
  if (!type.is_float()) {
    const int value_bits = type.bits - (type.is_signed_integer() ? 1 : 0);
    return make_int(type, static_cast<int64_t>(~uint64_t{0} >> (64 - value_bits)));
  }
  const uint64_t top = constant_bits(infinity(type));
  return make_float(type, decode(type, std::isinf(decode(type, top)) ? top - 1 : top));
}

Expr min_value(Type type) {
  if (type.is_signed_integer()) return ~max_value(type);
  return type.is_float() && type != e8m0 ? cast(type, -max_value(type)) : make_zero(type);
}

Expr min(const Expr& a, const Expr& b) {
  return common_type(a, b).is_bool() ? a && b : arithmetic(Op::Min, a, b);
}
Expr max(const Expr& a, const Expr& b) {
  return common_type(a, b).is_bool() ? a || b : arithmetic(Op::Max, a, b);
}
Expr clamp(const Expr& value, const Expr& low, const Expr& high) {
  return min(max(value, low), high);
}
Expr abs(const Expr& x) {
  if (x.type().is_float()) return math(Op::Abs, x);
  return x.type().is_signed_integer() ? fold(Op::Abs, x.type(), {x}) : x;
}

Expr exp(const Expr& x) { return math(Op::Exp, x); }
Expr exp2(const Expr& x) { return math(Op::Exp2, x); }
Expr log(const Expr& x) { return math(Op::Log, x); }
Expr log2(const Expr& x) { return math(Op::Log2, x); }
Expr log1p(const Expr& x) { return math(Op::Log1p, x); }
Expr sqrt(const Expr& x) { return math(Op::Sqrt, x); }
Expr rsqrt(const Expr& x) { return math(Op::Rsqrt, x); }
Expr tanh(const Expr& x) { return math(Op::Tanh, x); }
Expr sin(const Expr& x) { return math(Op::Sin, x); }
Expr cos(const Expr& x) { return math(Op::Cos, x); }
Expr erf(const Expr& x) { return math(Op::Erf, x); }
Expr floor(const Expr& x) { return rounding(Op::Floor, x); }
Expr ceil(const Expr& x) { return rounding(Op::Ceil, x); }
Expr trunc(const Expr& x) { return rounding(Op::Trunc, x); }
Expr round(const Expr& x) { return rounding(Op::Round, x); }

Expr sigmoid(const Expr& x) {
  const Type type = floating(x.type());
  const Expr wide = cast(type == f64 ? f64 : f32, x);
  return cast(type, 1.0 / (1.0 + exp(-wide)));
}

Expr pow(const Expr& x, const Expr& y) {
  if (is_const(y, 2) && x.type().is_float()) return x * x;
  return binary(Op::Pow, floating(common_type(x, y)), x, y);
}

Expr copysign(const Expr& magnitude, const Expr& sign) {
  return binary(Op::CopySign, floating(common_type(magnitude, sign)), magnitude, sign);
}

// NOLINTNEXTLINE(misc-redundant-expression)
Expr is_nan(const Expr& x) { return x.type().is_float() ? x != x : Expr(false); }
Expr is_inf(const Expr& x) { return x.type().is_float() ? abs(x) == infinity(f32) : Expr(false); }
Expr is_finite(const Expr& x) { return x.type().is_float() ? abs(x) < infinity(f32) : Expr(true); }

}  // namespace tilewright
