// Constant folding, and the identities that need no facts.
#include <algorithm>
#include <bit>
#include <cmath>

#include "expr/node.h"
#include "support/formats.h"
#include "support/integers.h"

namespace tilewright {
namespace {

bool is_constant(const Expr& e) { return e->op == Op::Const; }
double real_value(const Expr& e) { return decode(e.type(), constant_bits(e)); }

Expr fold_cast(Type to, const Expr& value) {
  const Type from = value.type();
  if (from.is_float()) {
    if (to == f64) return make_float(to, value->real);
    const double x = real_value(value);
    if (to.is_float()) return make_float(to, x);
    if (to.is_bool()) return x != 0;
    const bool fits = x > (to.is_signed_integer() ? -0x1p31 : -1.0) && x < 0x1p31;
    return fits ? make_int(to, static_cast<int64_t>(x)) : Expr();
  }
  if (!to.is_float()) return make_int(to, value->integer);
  const bool exact = value->integer >= (from == u64 ? 0 : -(int64_t{1} << 53)) &&
                     value->integer <= int64_t{1} << 53;
  return exact ? make_float(to, static_cast<double>(value->integer)) : Expr();
}

Expr fold_reinterpret(Type to, const Expr& value) {
  const uint64_t bits = constant_bits(value);
  if (to.lanes != 1) return {};
  if (!to.is_float()) return make_int(to, static_cast<int64_t>(bits));
  const double x = decode(to, bits);
  return std::isnan(x) ? Expr() : make_float(to, x);  // A constant would lose a NaN's payload.
}

/// Doubles hold the exact result to more than twice the digits, so rounding twice is harmless.
Expr fold_floats(Op op, Type type, double a, double b) {
  switch (op) {
    case Op::Add: return make_float(type, a + b);
    case Op::Sub: return make_float(type, a - b);
    case Op::Mul: return make_float(type, a * b);
    case Op::Div: return b == 0 ? Expr() : make_float(type, a / b);
    case Op::Min: return a == b ? Expr() : make_float(type, std::fmin(a, b));
    case Op::Max: return a == b ? Expr() : make_float(type, std::fmax(a, b));
    case Op::Neg: return make_float(type, -a);
    case Op::Abs: return make_float(type, std::fabs(a));
    case Op::Sqrt: return a < 0 ? Expr() : make_float(type, std::sqrt(a));
    case Op::Floor: return make_float(type, std::floor(a));
    case Op::Ceil: return make_float(type, std::ceil(a));
    case Op::Eq: return a == b;
    case Op::Ne: return a != b;
    case Op::Lt: return a < b;
    case Op::Le: return a <= b;
    default: return {};
  }
}

Expr fold_constants(Op op, Type type, const std::vector<Expr>& args) {
  const Expr& a = args.front();
  const Expr& b = args.back();
  if (op == Op::Cast) return fold_cast(type, a);
  if (op == Op::Reinterpret) return fold_reinterpret(type, a);
  if (a.type().is_float()) return fold_floats(op, type, real_value(a), real_value(b));
  const std::optional<int64_t> value = apply(op, a.type(), a->integer, b->integer);
  return value ? make_int(type, *value) : Expr();
}

Expr fold_identity(Op op, Type type, const Expr& a, const Expr& b) {
  const int64_t all = wrap(type, -1);
  switch (op) {
    case Op::Add:
    case Op::Xor:
      if (is_const(a, 0)) return b;
      [[fallthrough]];
    case Op::Sub:
    case Op::Shl:
    case Op::Shr: return is_const(b, 0) ? a : Expr();
    case Op::Mul:
      if (is_const(a, 1) || is_const(b, 0)) return b;
      return is_const(b, 1) || is_const(a, 0) ? a : Expr();
    case Op::FloorDiv:
    case Op::TruncDiv: return is_const(b, 1) ? a : Expr();
    case Op::FloorMod:
    case Op::TruncMod: return is_const(b, 1) ? make_int(type, 0) : Expr();
    case Op::And:
      if (is_const(a, all) || is_const(b, 0) || same(a, b)) return b;
      return is_const(b, all) || is_const(a, 0) ? a : Expr();
    case Op::Or:
      if (is_const(a, 0) || is_const(b, all) || same(a, b)) return b;
      return is_const(b, 0) || is_const(a, all) ? a : Expr();
    default: return {};
  }
}

}  // namespace

std::optional<int64_t> apply(Op op, Type type, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  const bool is_signed = type.is_signed_integer();
  const bool less = is_signed ? a < b : x < y;
  const bool divides = b != 0 && !(is_signed && b == -1 && a == INT64_MIN);
  const auto wrapped = [&](auto value) { return wrap(type, static_cast<int64_t>(value)); };
  switch (op) {
    case Op::Add: return wrapped(x + y);
    case Op::Sub: return wrapped(x - y);
    case Op::Mul: return wrapped(x * y);
    case Op::FloorDiv:
    case Op::TruncDiv:
      if (!divides) return std::nullopt;
      if (!is_signed) return wrapped(x / y);
      return wrapped(op == Op::FloorDiv ? floor_div(a, b) : a / b);
    case Op::FloorMod:
    case Op::TruncMod:
      if (!divides) return std::nullopt;
      if (!is_signed) return wrapped(x % y);
      return op == Op::FloorMod ? floor_mod(a, b) : a % b;
    case Op::Min: return less ? a : b;
    case Op::Max: return less ? b : a;
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::Shl:
    case Op::Shr:
      if (y >= type.bits) return std::nullopt;
      if (op == Op::Shl) return wrapped(x << y);
      return is_signed ? a >> y : wrapped(x >> y);
    case Op::Eq: return a == b;
    case Op::Ne: return a != b;
    case Op::Lt: return less;
    case Op::Le: return less || a == b;
    case Op::Not: return type.is_bool() ? 1 - a : wrapped(~x);
    case Op::Neg: return wrapped(0 - x);
    case Op::Abs: return is_signed && a < 0 ? wrapped(0 - x) : a;
    case Op::Popcount:
      return std::popcount(static_cast<uint64_t>(wrap({Type::UInt, type.bits}, a)));
    default: return std::nullopt;
  }
}

Expr by_permutations(const Expr& lookup) {
  const std::vector<Expr>& args = lookup->args;
  const auto word = [](int64_t bits) { return make_int(u32, bits); };
  const Expr pairs = (args[0] | args[0] >> word(4)) & word(0x00770077);
  const Expr selector = (pairs | pairs >> word(8)) & word(0x7777);
  const Expr is_high = (args[0] >> word(3) & word(0x01010101)) * word(255);
  return (fold(Op::PermuteBytes, u32, {args[1], args[2], selector}) & ~is_high) |
         (fold(Op::PermuteBytes, u32, {args[3], args[4], selector}) & is_high);
}

Expr fold(Op op, Type type, std::vector<Expr> args) {
  Expr result;
  if (op == Op::Select) {
    if (const auto taken = args[0].as_int()) return args[*taken != 0 ? 1 : 2];
    if (same(args[1], args[2])) return args[1];
  } else if ((op == Op::Cast || op == Op::Reinterpret) && args[0].type() == type) {
    return args[0];
  } else if (op == Op::PermuteBytes && is_constant(args[2])) {
    return by_shifts(make_expr(op, type, std::move(args)));
  } else if (args.size() <= 2 && std::ranges::all_of(args, is_constant)) {
    result = fold_constants(op, type, args);
  } else if (args.size() == 2 && !type.is_float()) {
    result = fold_identity(op, type, args[0], args[1]);
  } else if (op == Op::Not && args[0]->op == Op::Not) {
    return args[0]->args[0];
  }
  return result.defined() ? result : make_expr(op, type, std::move(args));
}

}  // namespace tilewright
