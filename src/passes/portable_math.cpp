// The exponentials are hot in softmax, and stay in `f32`. The rest compute in `f64`, where plain
// Taylor series have digits to spare and nothing needs a correction term.
#include "passes/portable_math.h"

#include <cmath>
#include <numbers>

#include "ir/walk.h"

namespace tilewright {
namespace {

using std::numbers::ln2;

/// The binary digits of 1 / pi, 28 at a time, so that each piece times an `f32` is an exact `f64`.
constexpr int kInversePi[] = {0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A,
                              0x6EE06DB, 0x14ACC9E, 0x21C820F};

constexpr auto is_expanded = [](const Expr& e) {
  using enum Op;
  for (const Op op : {Exp, Exp2, Log, Log2, Log1p, Pow, Tanh, Sin, Cos, Erf}) {
    if (e->op == op) return e.type().bits == 32;
  }
  return false;
};

double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

Expr polynomial(const Expr& x, int terms, FunctionRef<double(int)> coefficient) {
  Expr sum = make_float(x.type(), coefficient(terms - 1));
  for (int i = terms - 2; i >= 0; --i) sum = sum * x + make_float(x.type(), coefficient(i));
  return sum;
}

/// 2^n, for an `i32` within the normal range of `type`.
Expr power_of_two(Type type, const Expr& n) {
  return reinterpret(type, type == f64 ? cast(i64, n + 1023) << 52 : (n + 127) << 23);
}

/// Names intermediate values, so that an expression never repeats its operand.
class Expander {
 public:
  explicit Expander(Loc loc) : loc_(std::move(loc)) {}

  /// `e` is evaluated only where `reached` holds, and so must its loads be.
  Expr expand(const Expr& e, const Expr& reached = true) {
    if (!any_node(e, is_expanded)) return e;
    const bool lazy =
        e->op == Op::Select || (e.type().is_bool() && (e->op == Op::And || e->op == Op::Or));
    std::vector<Expr> args;
    for (const Expr& arg : e->args) {
      if (!lazy || args.empty()) {
        args.push_back(expand(arg, reached));
      } else {
        const bool if_true = args.size() == 1 && e->op != Op::Or;
        args.push_back(expand(arg, reached && (if_true ? args[0] : !args[0])));
      }
    }
    if (!is_expanded(e)) return with_args(e, std::move(args));
    for (Expr& arg : args) arg = let(cast(f32, arg->has_load ? select(reached, arg, 0.0) : arg));
    return let(cast(e.type(), function(e->op, args.front(), args.back())));
  }

  /// The bindings, and then the statements that use them.
  Block before(const Block& users) {
    append(lets_, users);
    return std::move(lets_);
  }

 private:
  Expr let(const Expr& value) {
    if (value->args.empty()) return value;
    Expr var = make_var("", value.type());
    lets_.push_back({Let{var, value}, loc_});
    return var;
  }

  Expr function(Op op, const Expr& x, const Expr& y) {
    if (op == Op::Exp || op == Op::Exp2) return exponential(x, op == Op::Exp2);
    const Expr wide = let(cast(f64, x));
    switch (op) {
      case Op::Log: return binary_logarithm(wide) * ln2;
      case Op::Log2: return binary_logarithm(wide);
      case Op::Log1p: return select(abs(x) < 0x1p-25, wide, binary_logarithm(let(wide + 1)) * ln2);
      case Op::Pow: return power(wide, let(cast(f64, y)));
      case Op::Tanh: return hyperbolic_tangent(wide);
      case Op::Sin: return select(x == 0, wide, sine(wide, 0));
      case Op::Cos: return sine(wide, 0.5);
      default: return error_function(wide);
    }
  }

  /// 2^n e^r, with |r| at most ln(2) / 2.
  Expr exponential(const Expr& x, bool base_two) {
    // The first part of ln 2 has so few digits that its product with n is exact.
    constexpr double kLn2High = 0x1.62Ep-1;
    const Expr bounded = let(base_two ? clamp(x, -160.0, 160.0) : clamp(x, -110.0, 110.0));
    const Expr n = let(round(base_two ? bounded : bounded * (1 / ln2)));
    const Expr r =
        let(base_two ? (bounded - n) * ln2 : bounded - n * kLn2High - n * (ln2 - kLn2High));
    const Expr series =
        r * r * polynomial(r, 6, [](int i) { return 1 / factorial(i + 2); }) + r + 1.0;
    // In two steps, so that the result can be subnormal or infinite.
    const Expr whole = let(cast(i32, n));
    const Expr half = let(whole >> 1);
    // Named, so that NVVM does not put a branch around it.
    const Expr power = let(series * power_of_two(f32, half) * power_of_two(f32, whole - half));
    return select(is_nan(x), x, power);
  }

  /// 2^x, for as far as an `f32` can tell.
  Expr binary_exponential(const Expr& x) {
    const Expr bounded = let(clamp(x, -200.0, 200.0));
    const Expr n = let(round(bounded));
    const Expr series =
        polynomial(let((bounded - n) * ln2), 10, [](int i) { return 1 / factorial(i); });
    return let(select(is_nan(x), x, series * power_of_two(f64, cast(i32, n))));
  }

  /// With x = 2^e m and m within a factor of sqrt(2) of 1, ln m is 2 atanh((m - 1) / (m + 1)).
  Expr binary_logarithm(const Expr& x) {
    const Expr ordinary = let(x > 0 && x < infinity(f64));
    const Expr safe = let(select(ordinary, x, 1.0));
    const Expr e = let(cast(i32, reinterpret(i64, safe * std::numbers::sqrt2) >> 52) - 1023);
    const Expr m = let(safe * power_of_two(f64, -e));
    const Expr s = let((m - 1) / (m + 1));
    const Expr series = s * polynomial(let(s * s), 8, [](int i) { return 2 / ln2 / (2 * i + 1); });
    const Expr special = select(x == 0, -infinity(f64), select(x > 0, x, make_float(f64, NAN)));
    return let(select(ordinary, series + cast(f64, e), special));
  }

  Expr power(const Expr& x, const Expr& y) {
    const Expr size = let(abs(x));
    const Expr magnitude =
        let(select(y == 0 || (size == 1 && (x > 0 || !is_nan(y))), make_float(f64, 1),
                   binary_exponential(let(y * binary_logarithm(size)))));
    const Expr is_whole = let(round(y) == y);
    const Expr is_odd = is_whole && round(y * 0.5) != y * 0.5;
    const Expr is_complex = x < 0 && size < infinity(f64) && !is_whole;
    return select(is_complex, make_float(f64, NAN),
                  select(is_odd, copysign(magnitude, x), magnitude));
  }

  Expr hyperbolic_tangent(const Expr& x) {
    const Expr growth = binary_exponential(let(x * (2 / ln2)));
    return select(abs(x) < 0x1p-13, x, (growth - 1) / (growth + 1));
  }

  /// sin(x + pi * phase). Whole half turns are dropped from each piece of x / pi, which is exact,
  /// so the rest is accurate however large x is.
  Expr sine(const Expr& x, double phase) {
    Expr rest = make_float(f64, phase);
    Expr half_turns = make_float(f64, 0);
    int place = 0;
    for (const int digits : kInversePi) {
      const Expr piece = let(x * make_float(f64, std::ldexp(digits, place -= 28)));
      const Expr sum = let(rest + (piece - round(piece * 0.5) * 2));
      const Expr whole = let(round(sum));
      rest = let(sum - whole);
      half_turns = half_turns + whole;
    }
    const Expr angle =
        let(select((cast(i32, half_turns) & 1) == 0, rest, -rest) * std::numbers::pi);
    return angle *
           polynomial(let(-(angle * angle)), 8, [](int i) { return 1 / factorial(2 * i + 1); });
  }

  /// The series whose terms are all positive. From 4 on, the result rounds to 1.
  Expr error_function(const Expr& x) {
    const Expr bounded = let(clamp(x, -4.0, 4.0));
    const Expr square = let(bounded * bounded);
    const Expr series = polynomial(square, 46, [](int i) {
      return 2 * std::numbers::inv_sqrtpi * std::ldexp(factorial(i), 2 * i) / factorial(2 * i + 1);
    });
    return select(is_nan(x), x, bounded * series * binary_exponential(let(square * (-1 / ln2))));
  }

  Loc loc_;
  Block lets_;
};

}  // namespace

Block expand_portable_math(const Block& block) {
  return rewrite(block, [](const Stmt& stmt) -> Replacement {
    bool needed = false;
    for_each_expr(stmt, [&](const Expr& e) { needed |= any_node(e, is_expanded); });
    if (!needed) return std::nullopt;

    Expander expander(stmt.loc());
    const Stmt expanded = map_exprs(stmt, [&](const Expr& e) { return expander.expand(e); });
    const auto* loop = expanded.as<While>();
    if (loop == nullptr) return expander.before({expanded});
    // The bindings belong to every test of the condition.
    Block trip = expander.before({{If{!loop->condition, {{Jump{true}, stmt.loc()}}}, stmt.loc()}});
    append(trip, loop->body);
    return Block{{While{true, std::move(trip)}, stmt.loc()}};
  });
}

}  // namespace tilewright
