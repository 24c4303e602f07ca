// Rewriting into normal form. Division and remainder round towards minus infinity throughout.
#include <algorithm>
#include <numeric>

#include "expr/facts.h"
#include "support/integers.h"

namespace tilewright {
namespace {

/// The constant right operand of `atom`, if it is that operation by a positive one; else 0.
int64_t divisor(const Expr& atom, Op op) {
  if (atom->op != op || !is_index(atom.type())) return 0;
  const int64_t n = atom->args[1].as_int().value_or(0);
  return n > 0 && n <= INT32_MAX ? n : 0;
}

/// `sum = unit * whole + rest`, where `rest` has the terms that `unit` does not divide.
struct Split {
  Linear whole;
  Linear rest;
};

Split split(const Linear& sum, int64_t unit) {
  Split parts{floor_div(sum.constant, unit), floor_mod(sum.constant, unit)};
  for (const Term& term : sum.terms) {
    if (term.coefficient % unit == 0) {
      parts.whole.terms.push_back({term.atom, term.coefficient / unit});
    } else {
      parts.rest.terms.push_back(term);
    }
  }
  return parts;
}

}  // namespace

class Simplifier {
 public:
  explicit Simplifier(const Facts& facts) : facts_(facts) {}

  Expr simplify(const Expr& e) {
    if (e->op == Op::Const) return e;
    if (is_index(e.type())) {
      const Linear sum = linear(e);
      const Expr* only = sum.as_atom();
      return only != nullptr && only->type() == e.type() ? *only : sum.build(e.type());
    }
    return e.type().is_bool() ? condition(e) : operands(e);
  }

  Linear linear(const Expr& e) {
    const auto arg = [&](int i) { return linear(e->args[i]); };
    const Type type = e.type();
    switch (e->op) {
      case Op::Const: return e->integer;
      case Op::Var: return atom(e);
      case Op::Add: return recombine(arg(0) + arg(1), type);
      case Op::Sub: return recombine(arg(0) - arg(1), type);
      case Op::Neg: return arg(0) * -1;
      case Op::Mul: return multiply(arg(0), arg(1), type);
      case Op::FloorDiv:
      case Op::FloorMod:
      case Op::TruncDiv:
      case Op::TruncMod: return division(e->op, arg(0), arg(1), type);
      case Op::Min:
      case Op::Max: return extremum(e->op, arg(0), arg(1), type);
      case Op::Shl:
      case Op::Shr:
      case Op::And: return bitwise(e->op, arg(0), arg(1), type);
      case Op::Cast:
        if (is_index(e->args[0].type())) {
          Linear value = arg(0);
          const bool exact = type == i64 ? !may_wrap(value, i32) : facts_.bounds(value).fits_i32();
          if (exact || e->args[0].type() == type) return value;
        }
        [[fallthrough]];
      default: {
        const Expr result = operands(e);
        return result->op == e->op ? atom(result) : read_linear(result);
      }
    }
  }

 private:
  Expr operands(const Expr& e) {
    if (e->args.empty()) return e;
    std::vector<Expr> args;
    args.reserve(e->args.size());
    if (e->op == Op::Select) {
      const Expr test = simplify(e->args[0]);
      if (const auto taken = test.as_int()) return simplify(e->args[*taken != 0 ? 1 : 2]);
      // Loads are where a condition pays: it may be the very guard that they would get.
      const Expr& chosen = e->args[1];
      args = {test, chosen->has_load ? facts_.with(test).simplify(chosen) : simplify(chosen),
              simplify(e->args[2])};
    } else {
      for (const Expr& arg : e->args) args.push_back(simplify(arg));
    }
    return std::ranges::equal(args, e->args, same) ? e : with_args(e, std::move(args));
  }

  Linear atom(const Expr& e) const {
    const Interval range = facts_.bounds(e);
    return range.low == range.high ? Linear(range.low) : Linear(e);
  }

  Linear opaque(Op op, const Linear& a, const Linear& b, Type type) const {
    // The same value is the same atom at either width.
    const auto narrow = [&](const Linear& sum) {
      return facts_.bounds(sum).fits_i32() &&
             std::ranges::all_of(sum.terms, [](const Term& t) { return t.atom.type() == i32; });
    };
    const bool keeps_range = op != Op::Mul && op != Op::Shl && op != Op::Shr;
    if (type == i64 && keeps_range && narrow(a) && narrow(b)) type = i32;
    const Expr e = fold(op, type, {a.build(type), b.build(type)});
    return e->op == op ? atom(e) : read_linear(e);
  }

  /// Overflow is undefined, but hashes lean on it. Their huge odd multipliers give them away, and
  /// such sums are left to wrap as they would have.
  bool may_wrap(const Linear& sum, Type type) const {
    const int64_t huge = int64_t{1} << (type == i32 ? 20 : 40);
    const auto is_huge = [&](int64_t k) { return k % 2 != 0 && (k >= huge || k <= -huge); };
    if (!is_huge(sum.constant) &&
        std::ranges::none_of(sum.terms, [&](const Term& t) { return is_huge(t.coefficient); })) {
      return false;
    }
    const Interval range = facts_.bounds(sum);
    return type == i32 ? !range.fits_i32()
                       : !range.within(-Interval::kNone / 2, Interval::kNone / 2);
  }

  Linear multiply(const Linear& a, const Linear& b, Type type) const {
    if (a.is_constant()) return b * a.constant;
    if (b.is_constant()) return a * b.constant;
    if (a.terms.size() * b.terms.size() > 12) return opaque(Op::Mul, a, b, type);
    Linear total = a * b.constant + (b - b.constant) * a.constant;
    for (const Term& x : a.terms) {
      for (const Term& y : b.terms) {
        std::vector<Expr> factors{cast(type, x.atom), cast(type, y.atom)};
        if (compare(x.atom, y.atom) > 0) std::swap(factors[0], factors[1]);
        total.add(Linear(make_expr(Op::Mul, type, std::move(factors))) * x.coefficient,
                  y.coefficient);
      }
    }
    return total;
  }

  /// The largest proper factor of `n` that splits `sum` into a multiple and a rest below it.
  std::optional<std::pair<int64_t, Split>> common_factor(const Linear& sum, int64_t n) const {
    std::optional<std::pair<int64_t, Split>> best;
    for (const Term& term : sum.terms) {
      const int64_t factor = std::gcd(term.coefficient, n);
      if (factor <= (best ? best->first : 1)) continue;
      Split parts = split(sum, factor);
      if (facts_.bounds(parts.rest).within(0, factor - 1)) best = {factor, std::move(parts)};
    }
    return best;
  }

  /// The quotient, if `sum` stays within one period.
  std::optional<int64_t> fixed_quotient(const Linear& sum, int64_t n) const {
    const Interval range = facts_.bounds(sum);
    if (floor_div(range.low, n) != floor_div(range.high, n)) return std::nullopt;
    return floor_div(range.low, n);
  }

  /// 1 if taking multiples of the divisor out of `sum` has raised it to where it could overflow, as
  /// from `x - 5` to `x + 3`. One multiple then has to stay.
  int64_t overshoot(const Linear& sum, const Linear& rest, Type type) const {
    const int64_t most = type == i32 ? INT32_MAX : Interval::kNone - 1;
    return sum.constant < 0 && rest.constant > 0 && facts_.bounds(rest).high > most ? 1 : 0;
  }

  Linear divide(const Linear& sum, int64_t n, Type type) const {
    const auto [whole, rest] = split(sum, n);
    if (const auto quotient = fixed_quotient(rest, n)) return whole + *quotient;
    if (const auto common = common_factor(rest, n)) {
      return whole + divide(common->second.whole, n / common->first, type);
    }
    if (const Expr* only = rest.as_atom()) {
      if (const int64_t m = divisor(*only, Op::FloorDiv); m != 0 && m * n <= INT32_MAX) {
        return whole + divide(read_linear((*only)->args[0]), m * n, only->type());
      }
      if (const int64_t m = divisor(*only, Op::FloorMod); m != 0 && m % n == 0) {
        const Type inner = only->type();
        return whole + modulo(divide(read_linear((*only)->args[0]), n, inner), m / n, inner);
      }
    }
    const int64_t back = overshoot(sum, rest, type);
    return whole + back + opaque(Op::FloorDiv, rest - back * n, n, type);
  }

  Linear modulo(const Linear& sum, int64_t n, Type type) const {
    Linear rest = split(sum, n).rest;
    if (const auto quotient = fixed_quotient(rest, n)) return rest - *quotient * n;
    if (const Congruence c = facts_.congruence(rest); c.modulus % n == 0) {
      return floor_mod(c.remainder, n);
    }
    if (const auto common = common_factor(rest, n)) {
      const auto& [factor, parts] = *common;
      return modulo(parts.whole, n / factor, type) * factor + parts.rest;
    }
    if (const Expr* only = rest.as_atom()) {
      if (const int64_t m = divisor(*only, Op::FloorMod); m != 0 && m % n == 0) {
        return modulo(read_linear((*only)->args[0]), n, only->type());
      }
    }
    return opaque(Op::FloorMod, rest - overshoot(sum, rest, type) * n, n, type);
  }

  Linear division(Op op, const Linear& a, const Linear& b, Type type) const {
    if (may_wrap(a, type) || may_wrap(b, type)) return opaque(op, a, b, type);
    const bool wants_quotient = op == Op::FloorDiv || op == Op::TruncDiv;
    if (op == Op::TruncDiv || op == Op::TruncMod) {
      if (facts_.bounds(a).low < 0 || facts_.bounds(b).low < 0) return opaque(op, a, b, type);
      op = wants_quotient ? Op::FloorDiv : Op::FloorMod;
    }
    if (b.is_constant() && b.constant > 0 && b.constant <= INT32_MAX) {
      return wants_quotient ? divide(a, b.constant, type) : modulo(a, b.constant, type);
    }
    if (facts_.proves_non_negative(a) && facts_.proves_non_negative(b - a - 1)) {
      return wants_quotient ? Linear(0) : a;
    }
    return opaque(op, a, b, type);
  }

  /// Joins digits that belong together: `x / n * n + x % n`, and `x / n % m * n + x % n`.
  Linear recombine(Linear sum, Type type) const {
    for (const Term& low : sum.terms) {
      const int64_t n = divisor(low.atom, Op::FloorMod);
      if (n == 0 || low.coefficient > INT32_MAX || low.coefficient < INT32_MIN) continue;
      for (const Term& high : sum.terms) {
        if (high.coefficient != low.coefficient * n) continue;
        const int64_t m = divisor(high.atom, Op::FloorMod);
        if (m * n > INT32_MAX || (m == 0 && high.atom->op != Op::FloorDiv)) continue;
        const Linear x = read_linear(low.atom->args[0]);
        if (may_wrap(x, low.atom.type())) continue;
        const Linear quotient = divide(x, n, low.atom.type());
        if (quotient != (m == 0 ? Linear(high.atom) : read_linear(high.atom->args[0]))) continue;
        const Linear joined = m == 0 ? x : modulo(x, m * n, low.atom.type());
        const Linear digits = Linear(low.atom) + Linear(high.atom) * n;
        return recombine(sum + (joined - digits) * low.coefficient, type);
      }
    }
    return sum;
  }

  Linear extremum(Op op, const Linear& a, const Linear& b, Type type) const {
    if (!may_wrap(a, type) && !may_wrap(b, type)) {
      if (facts_.proves_non_negative(b - a)) return op == Op::Min ? a : b;
      if (facts_.proves_non_negative(a - b)) return op == Op::Min ? b : a;
    }
    return opaque(op, a, b, type);
  }

  /// Shifts and masks are arithmetic, unless bits fall off the top.
  Linear bitwise(Op op, const Linear& a, const Linear& b, Type type) const {
    const int64_t k = b.is_constant() ? b.constant : -1;
    if (k >= 0 && k < INT32_MAX && !may_wrap(a, type)) {
      if (op == Op::And && is_power_of_two(k + 1)) return modulo(a, k + 1, type);
      if (op == Op::Shr && k < 31) return divide(a, int64_t{1} << k, type);
      // cppcheck-suppress shiftNegativeLHS ; C++20 defines it.
      if (op == Op::Shl && k < 31 && facts_.bounds(a).within(INT32_MIN >> k, INT32_MAX >> k)) {
        return a * (int64_t{1} << k);
      }
    }
    return opaque(op, a, b, type);
  }

  Expr comparison(Op op, const Expr& left, const Expr& right) {
    const Type type = left.type();
    const Linear a = linear(left);
    const Linear b = linear(right);
    if (!may_wrap(a, type) && !may_wrap(b, type)) {
      const Linear gap = b - a - (op == Op::Lt ? 1 : 0);
      const bool above = facts_.proves_non_negative(gap * -1 - 1);
      if (op == Op::Lt || op == Op::Le) {
        if (above || facts_.proves_non_negative(gap)) return !above;
      } else {
        const Congruence steps = facts_.congruence(gap);
        if (above || steps.remainder != 0 || facts_.proves_non_negative(gap - 1))
          return op == Op::Ne;
        if (facts_.proves_non_negative(gap) && facts_.proves_non_negative(gap * -1)) {
          return op == Op::Eq;
        }
      }
    }
    return fold(op, boolean, {a.build(type), b.build(type)});
  }

  /// Pushes a negation as far in as it goes. Floats stop it, because of NaN.
  static Expr negate(const Expr& e) {
    if (e->args.size() != 2 || is_access(e) || e->args[0].type().is_float()) return !e;
    const Expr& a = e->args[0];
    const Expr& b = e->args[1];
    switch (e->op) {
      case Op::And: return negate(a) || negate(b);
      case Op::Or: return negate(a) && negate(b);
      case Op::Eq: return a != b;
      case Op::Ne: return a == b;
      case Op::Lt: return b <= a;
      case Op::Le: return b < a;
      default: return !e;
    }
  }

  Expr condition(const Expr& e) {
    Expr result;
    if (e->op == Op::Not) {
      result = negate(simplify(e->args[0]));
    } else if (e->op >= Op::Eq && e->op <= Op::Le && is_index(e->args[0].type())) {
      result = comparison(e->op, e->args[0], e->args[1]);
    } else {
      result = operands(e);
    }
    if (facts_.true_.empty() || result->op == Op::Const) return result;
    const Expr opposite = negate(result);
    for (const Expr& known : facts_.true_) {
      if (same(known, result) || same(known, opposite)) return same(known, result);
    }
    return result;
  }

  const Facts& facts_;
};

Expr Facts::simplify(const Expr& e) const { return Simplifier(*this).simplify(e); }
Linear Facts::linear(const Expr& e) const { return Simplifier(*this).linear(e); }

}  // namespace tilewright
