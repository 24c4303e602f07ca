// The operators of the language: what they accept, and the type of what they give.
#include <cmath>
#include <limits>

#include <bit>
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
  if (a.lanes != 1 || b.lanes != 1) return a.lanes != 1 ? a : b;
  if (a.is_float() || b.is_float()) {
    if (rank(a) == rank(b)) return f32;
    return rank(a) > rank(b) ? a : b;
  }
  if (a.is_bool() || b.is_bool()) return a.is_bool() ? b : a;
  if (a.bits != b.bits) return a.bits > b.bits ? a : b;
  return {Type::UInt, a.bits};
}

Type bits_of(Type type) { return {Type::UInt, static_cast<uint8_t>(type.total_bits())}; }

/// The GPU computes on both lanes of these at once.
bool is_native_pair(Type type) { return type == f16.with_lanes(2) || type == bf16.with_lanes(2); }

Expr by_lanes(int lanes, FunctionRef<Expr(int)> lane) {
  std::vector<Expr> values;
  for (int i = 0; i < lanes; ++i) values.push_back(lane(i));
  return pack(values);
}

void require_scalar(std::string_view what, Type type) {
  if (type.lanes != 1) refuse(format("{} does not take {}", what, type.name()));
}

Expr packed_binary(Op op, const Expr& a, const Expr& b) {
  const Type type = a.type();
  if (is_native_pair(type)) {
    if (op == Op::Min || op == Op::Max) return make_expr(op, type, {a, b});
    if (op == Op::Add || op == Op::Sub) return fma(b, op == Op::Add ? 1.0 : -1.0, a);
    if (op == Op::Mul) return fma(a, b, -0.0);
  }
  return by_lanes(type.lanes, [&](int i) {
    return fold(op, type.scalar(), {lane_of(a, i), lane_of(b, i)});
  });
}

Expr binary(Op op, Type type, const Expr& a, const Expr& b) {
  if (type.lanes != 1) return packed_binary(op, cast(type, a), cast(type, b));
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
  require_scalar("a comparison", type);
  return fold(op, boolean, {cast(type, a), cast(type, b)});
}

Type floating(Type type) { return type.is_float() ? computed(type) : f32; }

Expr math(Op op, const Expr& x) {
  if (x.type().lanes != 1)
    return by_lanes(x.type().lanes, [&](int i) { return math(op, lane_of(x, i)); });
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
  if (type.lanes != 1) return a * -1;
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
Expr operator~(const Expr& a) {
  require_scalar("`~`", a.type());
  return fold(Op::Not, integral("`~`", a, a), {a});
}
Expr operator<<(const Expr& a, const Expr& b) {
  return binary(Op::Shl, numeric(integral("`<<`", a, b)), a, b);
}
Expr operator>>(const Expr& a, const Expr& b) {
  return binary(Op::Shr, numeric(integral("`>>`", a, b)), a, b);
}

Expr by_shifts(const Expr& permutation) {
  const auto& args = permutation->args;
  Expr result = make_zero(u32);
  for (int i = 0; i < 4; ++i) {
    const Expr choice = args[2] >> 4 * i & 7;
    result = result | (select(choice < 4, args[0], args[1]) >> (choice & 3) * 8 & 255) << 8 * i;
  }
  return result;
}

Expr popcount(const Expr& a) {
  require_scalar("popcount", a.type());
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
  if (from.lanes != 1 && from.lanes != type.lanes)
    refuse(format("{} cannot be cast to {}", from.name(), type.name()));
  if (type.lanes != 1) {
    return by_lanes(type.lanes, [&](int i) {
      return cast(type.scalar(), from.lanes == 1 ? value : lane_of(value, i));
    });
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

Expr pack(const std::vector<Expr>& lanes) {
  if (lanes.size() == 1) return lanes[0];
  const Type one = lanes.empty() ? boolean : lanes[0].type();
  if (one.is_bool() || one.lanes != 1 || !std::has_single_bit(lanes.size()) ||
      lanes.size() * one.bits > 64) {
    refuse(format("{} values of {} cannot be packed: a packed value has 8, 16, 32 or 64 bits",
                  lanes.size(), one.name()));
  }
  const Type type = one.with_lanes(static_cast<int>(lanes.size()));
  const auto is_rounded = [](const Expr& e) {
    return e->op == Op::Cast && e->args[0].type() == f32;
  };
  if (is_native_pair(type) && is_rounded(lanes[0]) && is_rounded(lanes[1]))
    return make_expr(Op::Pack, type, {lanes[0]->args[0], lanes[1]->args[0]});
  const Type word = type.total_bits() <= 32 ? u32 : u64;
  Expr bits = make_zero(word);
  for (int i = 0; i < type.lanes; ++i) {
    const Expr lane = cast(word, reinterpret(bits_of(one), cast(one, lanes[i])));
    bits = bits | lane << make_int(word, int64_t{i} * one.bits);
  }
  return reinterpret(type, cast(bits_of(type), bits));
}

Expr lane_of(const Expr& packed, int lane) {
  const Type type = packed.type();
  if (lane < 0 || lane >= type.lanes) refuse(format("{} has no lane {}", type.name(), lane));
  if (type.total_bits() > 64) refuse(format("{} is wider than 64 bits", type.name()));
  const Expr bits = reinterpret(bits_of(type), packed);
  const Expr low = bits >> make_int(bits.type(), int64_t{lane} * type.bits);
  return reinterpret(type.scalar(), cast(bits_of(type.scalar()), low));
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
Expr fma(const Expr& a, const Expr& b, const Expr& c) {
  const Type type = numeric(common_type(make_zero(common_type(a, b)), c));
  if (!type.is_float()) return a * b + c;
  const Expr x = cast(type, a);
  const Expr y = cast(type, b);
  const Expr z = cast(type, c);
  if (type.lanes == 1 || is_native_pair(type)) return make_expr(Op::Fma, type, {x, y, z});
  return by_lanes(type.lanes,
                  [&](int i) { return fma(lane_of(x, i), lane_of(y, i), lane_of(z, i)); });
}

Expr abs(const Expr& x) {
  if (is_native_pair(x.type()))
    return reinterpret(x.type(), reinterpret(u32, x) & make_int(u32, 0x7FFF7FFF));
  if (x.type().lanes != 1)
    return by_lanes(x.type().lanes, [&](int i) { return abs(lane_of(x, i)); });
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
