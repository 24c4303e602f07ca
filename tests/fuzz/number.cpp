#include "number.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "support/check.h"
#include "support/formats.h"

namespace tilewright::fuzz {
namespace {

using Wide = __int128_t;

Number wrapped(Type type, Wide value) {
  if (type.is_bool()) return {value != 0 ? 1 : 0};
  const int spare = 64 - type.bits;
  const uint64_t high = static_cast<uint64_t>(value) << spare;
  return {type.is_signed_integer() ? static_cast<int64_t>(high) >> spare
                                   : static_cast<int64_t>(high >> spare)};
}

Number rounded(Type type, double value) {
  return {.real = type.bits == 32 ? static_cast<float>(value) : decode(type, encode(type, value))};
}

Number truth(bool holds) { return {holds ? 1 : 0}; }

/// Towards zero, within the 32 or 64 bits through which `type` is reached.
Wide saturated(Type type, double value) {
  if (std::abs(value) < 0x1p31 && (value >= 0 || type.is_signed_integer()))
    return static_cast<int32_t>(value);
  if (std::isnan(value)) throw Unspecified();
  const Wide count = Wide{1} << std::max<int>(type.bits, 32);
  const Wide least = type.is_signed_integer() ? -count / 2 : 0;
  return std::clamp(static_cast<Wide>(std::clamp(value, -0x1p70, 0x1p70)), least,
                    least + count - 1);
}

Number apply_to_reals(Op op, Type type, double a, double b) {
  switch (op) {
    case Op::Add: return rounded(type, a + b);
    case Op::Sub: return rounded(type, a - b);
    case Op::Mul: return rounded(type, a * b);
    case Op::Div: return rounded(type, a / b);
    case Op::Min: return {.real = std::fmin(a, b)};
    case Op::Max: return {.real = std::fmax(a, b)};
    case Op::Neg: return {.real = -a};
    case Op::Abs: return {.real = std::abs(a)};
    case Op::Floor: return {.real = std::floor(a)};
    case Op::Ceil: return {.real = std::ceil(a)};
    case Op::Trunc: return {.real = std::trunc(a)};
    case Op::Round: return {.real = std::nearbyint(a)};
    case Op::CopySign: return {.real = std::copysign(a, b)};
    case Op::Eq: return truth(a == b);
    case Op::Ne: return truth(a != b);
    case Op::Lt: return truth(a < b);
    case Op::Le: return truth(a <= b);
    default: internal_error(format("the evaluator lacks `{}` on floats", op_name(op)));
  }
}

Wide quotient(Wide a, Wide b, bool floors) {
  if (b == 0) throw Unspecified();
  return a / b - (floors && a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

Wide apply_to_integers(Op op, Type type, Wide a, Wide b) {
  if ((op == Op::Shl || op == Op::Shr) && (b < 0 || b >= type.bits)) throw Unspecified();
  switch (op) {
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::FloorDiv: return quotient(a, b, true);
    case Op::FloorMod: return a - b * quotient(a, b, true);
    case Op::TruncDiv: return quotient(a, b, false);
    case Op::TruncMod: return a - b * quotient(a, b, false);
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::Shl: return a * (Wide{1} << b);
    case Op::Shr: return a >> b;
    case Op::Not: return type.is_bool() ? a ^ 1 : ~a;
    case Op::Neg: return -a;
    case Op::Abs: return a < 0 ? -a : a;
    case Op::Eq: return a == b;
    case Op::Ne: return a != b;
    case Op::Lt: return a < b;
    case Op::Le: return a <= b;
    default: internal_error(format("the evaluator lacks `{}` on integers", op_name(op)));
  }
}

}  // namespace

Number read_element(Type type, const uint8_t* array, int64_t position) {
  uint64_t bits = 0;
  std::memcpy(&bits, array + position * type.bits / 8, type.bytes());
  if (type.bits == 4) bits = bits >> 4 * (position % 2) & 0xF;
  return type.is_float() ? Number{.real = decode(type, bits)} : wrapped(type, bits);
}

void write_element(Type type, uint8_t* array, int64_t position, Number value) {
  uint64_t bits = type.is_float() ? encode(type, value.real) : value.integer;
  uint8_t* place = array + position * type.bits / 8;
  if (type.bits == 4)
    bits = position % 2 == 0 ? (*place & 0xF0) | (bits & 0xF) : (*place & 0xF) | bits << 4;
  std::memcpy(place, &bits, type.bytes());
}

Number convert(Number value, Type from, Type to) {
  if (from.is_float()) {
    if (to.is_float()) return rounded(to, value.real);
    return to.is_bool() ? truth(value.real != 0) : wrapped(to, saturated(to, value.real));
  }
  if (!to.is_float()) return wrapped(to, value.integer);
  return rounded(to, from == u64 ? static_cast<double>(static_cast<uint64_t>(value.integer))
                                 : static_cast<double>(value.integer));
}

Number operate(Op op, Type type, Number a, Number b, Overflow overflow) {
  if (type.is_float()) return apply_to_reals(op, type, a.real, b.real);
  const Wide exact = apply_to_integers(op, type, a.integer, b.integer);
  const Number result = wrapped(type, exact);
  const bool overflows = (type == i32 || type == i64) && result.integer != exact;
  if (overflows && overflow == Overflow::Unspecified) throw Unspecified();
  return result;
}

Number evaluate(const Expr& e, FunctionRef<Number(const Expr&)> leaf, Overflow overflow) {
  const Op op = e->op;
  if (op == Op::Const) return e->type.is_float() ? rounded(e->type, e->real) : Number{e->integer};
  if (op == Op::Var || op == Op::Load) return leaf(e);

  const Type type = e->args[0]->type;
  const Number a = evaluate(e->args[0], leaf, overflow);
  if (op == Op::Cast) return convert(a, type, e->type);
  if (op == Op::Reinterpret) {
    uint8_t bits[8] = {};
    write_element(type, bits, 0, a);
    return read_element(e->type, bits, 0);
  }
  if (op == Op::Select) return evaluate(e->args[a.integer != 0 ? 1 : 2], leaf, overflow);
  if (type.is_bool() && op == (a.integer != 0 ? Op::Or : Op::And)) return a;
  return operate(op, type, a, e->args.size() > 1 ? evaluate(e->args[1], leaf, overflow) : Number{},
                 overflow);
}

}  // namespace tilewright::fuzz
