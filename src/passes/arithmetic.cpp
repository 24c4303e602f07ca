#include "passes/arithmetic.h"

#include <cmath>
#include <numbers>

#include <algorithm>
#include "ir/walk.h"

namespace tilewright {
namespace {

Type computed_in(Type type) {
  if (type.is_float()) return type == f64 ? f64 : f32;
  return type.bits < 8 ? Type{type.kind, 8} : type;
}

Expr unary(Op op, const Expr& x) { return make_expr(op, x.type(), {x}); }

Expr approximate(const Expr& e) {
  const Expr& x = e->args[0];
  switch (e->op) {
    case Op::Exp2: return unary(Op::FastExp2, x);
    case Op::Exp: return unary(Op::FastExp2, x * std::numbers::log2e);
    case Op::Log2: return unary(Op::FastLog2, x);
    case Op::Log: return unary(Op::FastLog2, x) * std::numbers::ln2;
    case Op::Sqrt: return unary(Op::FastSqrt, x);
    case Op::Rsqrt: return unary(Op::FastRsqrt, x);
    case Op::Div:
      return x * (e->args[1]->op == Op::Const && e->args[1]->real != 0
                      ? 1.0 / e->args[1]
                      : unary(Op::FastRcp, e->args[1]));
    default: return e;
  }
}

/// A division by a power of two is exactly a multiplication.
Expr strength_reduced(const Expr& e) {
  int exponent = 0;
  if (e->op != Op::Div || e->args[1]->op != Op::Const ||
      std::frexp(e->args[1]->real, &exponent) != 0.5 || std::abs(exponent) > 100) {
    return e;
  }
  return e->args[0] * make_float(e.type(), 1 / e->args[1]->real);
}

Expr fused(const Expr& e) {
  if (e->op != Op::Add && e->op != Op::Sub) return e;
  const Expr& a = e->args[0];
  const Expr& b = e->args[1];
  const auto sign = [&](const Expr& x) { return e->op == Op::Sub ? -x : x; };
  if (a->op == Op::Mul) return make_expr(Op::Fma, e.type(), {a->args[0], a->args[1], sign(b)});
  if (b->op == Op::Mul) return make_expr(Op::Fma, e.type(), {sign(b->args[0]), b->args[1], a});
  return e;
}

/// Whether `narrow` holds the `f32` exactly, because it only rearranges values of that type.
bool fits(Type narrow, const Expr& e) {
  if (e->op == Op::Cast) return e->args[0].type() == narrow;
  const bool chooses = e->op == Op::Abs || e->op == Op::Neg || e->op == Op::Min || e->op == Op::Max;
  return chooses &&
         std::ranges::all_of(e->args, [&](const Expr& arg) { return fits(narrow, arg); });
}

/// As a cast, but without a needless trip through a 16-bit type.
Expr widen(Type wide, const Expr& e) {
  const bool returns = wide == f32 && (e.type() == f16 || e.type() == bf16) && e->op == Op::Cast &&
                       e->args[0].type() == f32 && fits(e.type(), e->args[0]);
  return returns ? e->args[0] : cast(wide, e);
}

}  // namespace

Block state_arithmetic(const Block& body, bool fast_math) {
  return rewrite_exprs(body, [&](const Expr& e) {
    if (e->op == Op::Cast && e.type() == f32) return widen(f32, e->args[0]);
    if (e->op < Op::Add || e->op == Op::Select || e.type().lanes != 1) return e;
    const Type narrow = e->args[0].type();
    const Type wide = computed_in(narrow);
    Expr result = e;
    if (wide != narrow) {
      std::vector<Expr> args;
      for (const Expr& arg : e->args) args.push_back(widen(wide, arg));
      result = fold(e->op, e.type().is_bool() ? boolean : wide, std::move(args));
    }
    if (result->op == Op::ExactDiv || result->op == Op::ExactSqrt) {
      result = make_expr(result->op == Op::ExactDiv ? Op::Div : Op::Sqrt, wide, result->args);
    } else if (result.type().is_float() && result->op != Op::Const) {
      result = strength_reduced(result);
      result = fused(fast_math && wide == f32 ? approximate(result) : result);
    }
    return cast(e.type(), result);
  });
}

}  // namespace tilewright
