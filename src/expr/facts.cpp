#include "expr/facts.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "support/integers.h"

namespace tilewright {
namespace {

constexpr int64_t kNone = Interval::kNone;
constexpr int kMostTriedFacts = 6;

bool unbounded(int64_t end) { return end == kNone || end <= -kNone; }

int64_t times(int64_t a, int64_t b) {
  int64_t result = 0;
  if (a == 0 || b == 0) return 0;
  if (!unbounded(a) && !unbounded(b) && !__builtin_mul_overflow(a, b, &result)) return result;
  return (a < 0) != (b < 0) ? -kNone : kNone;
}

int64_t plus(int64_t a, int64_t b, int64_t if_unknown) {
  int64_t result = 0;
  return unbounded(a) || unbounded(b) || __builtin_add_overflow(a, b, &result) ? if_unknown
                                                                               : result;
}

Interval operator+(Interval a, Interval b) {
  return {plus(a.low, b.low, -kNone), plus(a.high, b.high, kNone)};
}

Interval operator*(Interval a, Interval b) {
  const auto [low, high] = std::minmax(
      {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return {low, high};
}

Interval point(int64_t value) { return {value, value}; }
Interval meet(Interval a, Interval b) { return {std::max(a.low, b.low), std::min(a.high, b.high)}; }

Interval range_of(Type type) {
  if (type.is_bool()) return {0, 1};
  if (type.is_float() || type.bits == 64) return {};
  const int64_t count = int64_t{1} << type.bits;
  return type.is_signed_integer() ? Interval{-count / 2, count / 2 - 1} : Interval{0, count - 1};
}

Interval quotient(Interval a, Interval b) {
  if (b.low <= 0) return b.low == 0 && a.low >= 0 ? Interval{0, a.high} : Interval{};
  return {unbounded(a.low) ? -kNone : floor_div(a.low, a.low < 0 ? b.low : b.high),
          unbounded(a.high) ? kNone : floor_div(a.high, a.high < 0 ? b.high : b.low)};
}

Interval binary_bounds(Op op, Interval a, Interval b) {
  const bool natural = a.low >= 0 && b.low >= 0;
  switch (op) {
    case Op::Add: return a + b;
    case Op::Sub: return a + b * point(-1);
    case Op::Mul: return a * b;
    case Op::TruncDiv: return natural ? quotient(a, b) : Interval{};
    case Op::FloorDiv: return quotient(a, b);
    case Op::TruncMod:
      if (!natural) return {};
      [[fallthrough]];
    case Op::FloorMod:
      if (b.low < 0) return {};
      return {0, std::min(plus(b.high, -1, kNone), natural ? a.high : kNone)};
    case Op::Min: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::Max: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case Op::And:
      if (a.low < 0 && b.low < 0) return {};
      return {0, std::min(a.low < 0 ? kNone : a.high, b.low < 0 ? kNone : b.high)};
    case Op::Or:
    case Op::Xor:
      if (!natural || std::max(a.high, b.high) > kNone / 4) return {};
      return {0,
              static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(a.high | b.high) + 1)) - 1};
    case Op::Shr:
      if (!natural || b.low > 62) return {};
      return {0, unbounded(a.high) ? kNone : a.high >> b.low};
    default: return {};
  }
}

/// Large moduli are of no use, and cutting them to a divisor keeps the arithmetic in range.
Congruence reduced(int64_t modulus, int64_t remainder) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  if (modulus == 0 && remainder > -kLimit && remainder < kLimit) return {0, remainder};
  if (modulus == 0 || modulus > kLimit) modulus = std::gcd(modulus, kLimit);
  return {modulus, floor_mod(remainder, modulus)};
}

Congruence operator+(Congruence a, Congruence b) {
  return reduced(std::gcd(a.modulus, b.modulus), a.remainder + b.remainder);
}

Congruence operator*(Congruence a, Congruence b) {
  return reduced(
      std::gcd(a.modulus * b.modulus, std::gcd(a.modulus * b.remainder, b.modulus * a.remainder)),
      a.remainder * b.remainder);
}

Congruence either(Congruence a, Congruence b) {
  return reduced(std::gcd(std::gcd(a.modulus, b.modulus), a.remainder - b.remainder), a.remainder);
}

/// What is known is sorted by this. Variables come last and by age, so a new one is appended.
int64_t sort_key(const Expr& atom) {
  return atom->op == Op::Var ? atom->integer : -static_cast<int64_t>(atom->hash >> 1);
}

constexpr auto key_of = [](const auto& known) { return sort_key(known.atom); };

}  // namespace

const Facts::Known* Facts::find(const Expr& atom) const {
  const int64_t key = sort_key(atom);
  for (auto known = std::ranges::lower_bound(known_, key, {}, key_of);
       known != known_.end() && key_of(*known) == key; ++known) {
    if (same(known->atom, atom)) return &*known;
  }
  return nullptr;
}

Facts::Known& Facts::entry(const Expr& atom) {
  if (const Known* known = find(atom)) return known_[known - known_.data()];
  return *known_.insert(std::ranges::upper_bound(known_, sort_key(atom), {}, key_of), Known{atom});
}

void Facts::add_range(const Expr& var, const Expr& extent) {
  const int64_t most = bounds(extent).high;
  entry(var).bounds = {0, std::max<int64_t>(plus(most, -1, kNone), 0)};
  if (!extent.as_int()) assume(var < extent);
}

void Facts::add_binding(const Expr& var, const Expr& value) {
  if (value.type().is_float()) return;
  const Known known{var, bounds(value), congruence(value)};
  // Each scope copies the facts, so one that the type already implies is not kept.
  const Interval whole = range_of(var.type());
  const bool says_nothing =
      whole.within(known.bounds.low, known.bounds.high) && known.congruence.modulus == 1;
  if (!says_nothing || find(var) != nullptr) entry(var) = known;
}

void Facts::assume_non_negative(const Linear& sum) {
  for (const Term& term : sum.terms) {
    if (term.atom->has_load || unbounded(term.coefficient)) return;
  }
  for (const Term& term : sum.terms) {
    const int64_t rest = bounds(sum - Linear(term.atom) * term.coefficient).high;
    if (unbounded(rest)) continue;
    const int64_t limit = floor_div(rest, std::abs(term.coefficient));
    Interval& known = entry(term.atom).bounds;
    const Interval tighter =
        meet(known, term.coefficient > 0 ? Interval{-limit, kNone} : Interval{-kNone, limit});
    if (tighter.low <= tighter.high) known = tighter;
  }
  if (sum.terms.size() > 1) non_negative_.push_back(sum);
}

void Facts::assume_equal(const Expr& a, const Expr& b) {
  const auto modulus = a->op == Op::FloorMod ? a->args[1].as_int() : std::nullopt;
  if (modulus > 0 && *modulus <= INT32_MAX && b.as_int() && !a->has_load) {
    // Of `k * atom + c`, with a multiple of the modulus on the right, only the atom is learned.
    const Linear sum = read_linear(a->args[0]);
    if (sum.terms.size() == 1 && sum.constant == 0 && !unbounded(sum.terms[0].coefficient) &&
        (sum.terms[0].coefficient == 1 || b->integer == 0)) {
      const int64_t period = *modulus / std::gcd(*modulus, sum.terms[0].coefficient);
      Congruence& known = entry(sum.terms[0].atom).congruence;
      if (known.remainder == 0 && b->integer == 0) {
        known = reduced(std::lcm(known.modulus, period), 0);
      } else if (known.modulus != 0 && period > known.modulus) {
        known = reduced(period, b->integer);
      }
    }
  }
  const Linear difference = read_linear(a) - read_linear(b);
  assume_non_negative(difference);
  assume_non_negative(difference * -1);
}

void Facts::assume(const Expr& condition) {
  const Expr c = simplify(condition);
  if (c->op == Op::Const) return;
  if (c->op == Op::And) {
    assume(c->args[0]);
    assume(c->args[1]);
    return;
  }
  if (c->has_load) return;
  const bool on_indices = c->args.size() == 2 && is_index(c->args[0].type());
  if (on_indices && (c->op == Op::Lt || c->op == Op::Le)) {
    assume_non_negative(read_linear(c->args[1]) - read_linear(c->args[0]) -
                        (c->op == Op::Lt ? 1 : 0));
  } else if (on_indices && c->op == Op::Eq) {
    assume_equal(c->args[0], c->args[1]);
  } else {
    true_.push_back(c);
  }
}

Facts Facts::with(const Expr& condition) const {
  Facts more = *this;
  more.assume(condition);
  return more;
}

Interval Facts::bounds(const Expr& e) const {
  const Type type = e.type();
  if (type.is_float()) return {};
  if (e->op == Op::Const) return type == u64 && e->integer < 0 ? Interval{} : point(e->integer);
  Interval result;
  if (e->op == Op::Cast) {
    result = bounds(e->args[0]);
  } else if (e->op == Op::Select) {
    const Interval a = bounds(e->args[1]);
    const Interval b = bounds(e->args[2]);
    result = {std::min(a.low, b.low), std::max(a.high, b.high)};
  } else if (e->args.size() == 2 && !is_access(e) && type != u64) {
    result = binary_bounds(e->op, bounds(e->args[0]), bounds(e->args[1]));
  }
  const Interval whole = range_of(type);
  const bool wraps = !is_index(type) || e->op == Op::Cast;
  const bool fits = result.within(type == u64 ? 0 : whole.low, whole.high);
  result = wraps && !fits ? whole : meet(result, whole);
  if (result.low > result.high) result = whole;
  if (const Known* known = find(e)) {
    const Interval both = meet(result, known->bounds);
    if (both.low <= both.high) result = both;
  }
  return result;
}

Interval Facts::bounds(const Linear& sum) const {
  Interval total = point(sum.constant);
  for (const Term& term : sum.terms) total = total + bounds(term.atom) * point(term.coefficient);
  return total;
}

Congruence Facts::congruence(const Expr& e) const {
  if (!is_index(e.type())) return {};
  if (const Known* known = find(e); known != nullptr && known->congruence.modulus != 1) {
    return known->congruence;
  }
  const auto of = [&](int i) { return congruence(e->args[i]); };
  switch (e->op) {
    case Op::Const: return reduced(0, e->integer);
    case Op::Cast: return e.type() == i64 ? of(0) : Congruence{};
    case Op::Add: return of(0) + of(1);
    case Op::Sub: return of(0) + of(1) * Congruence{0, -1};
    case Op::Mul: return of(0) * of(1);
    case Op::Min:
    case Op::Max: return either(of(0), of(1));
    case Op::Select: return either(of(1), of(2));
    case Op::FloorMod:
    case Op::TruncMod: return of(0) + of(1) * Congruence{};
    case Op::FloorDiv: {
      const Congruence a = of(0);
      const auto n = e->args[1].as_int();
      if (n > 0 && a.modulus % *n == 0) return reduced(a.modulus / *n, floor_div(a.remainder, *n));
      return {};
    }
    default: return {};
  }
}

Congruence Facts::congruence(const Linear& sum) const {
  Congruence total = reduced(0, sum.constant);
  for (const Term& term : sum.terms) {
    total = total + congruence(term.atom) * reduced(0, term.coefficient);
  }
  return total;
}

bool Facts::proves_multiple(const Expr& e, int64_t n) const {
  return n == 1 || (is_index(e.type()) && congruence(linear(e)).is_multiple_of(n));
}

/// Tries to be rid of `term` by putting something no greater in its place.
bool Facts::non_negative_without(const Linear& sum, const Term& term, int depth) const {
  const Expr& atom = term.atom;
  const int64_t k = term.coefficient;
  if (unbounded(k) || std::abs(k) > INT32_MAX) return false;
  // The search is exponential in the facts that it tries, and the latest are the likeliest.
  int tries = kMostTriedFacts;
  for (auto fact = non_negative_.rbegin(); fact != non_negative_.rend() && tries > 0; ++fact) {
    const int64_t c = fact->coefficient(atom);
    if (c == 0 || (c > 0) != (k > 0) || k % c != 0) continue;
    if (non_negative(sum - *fact * (k / c), depth)) return true;
    --tries;
  }
  if (atom->args.size() != 2 || is_access(atom) || !is_index(atom.type())) return false;
  const Linear rest = sum - Linear(atom) * k;
  const auto replaced = [&](const Linear& value) { return non_negative(rest + value * k, depth); };
  const Linear a = read_linear(atom->args[0]);
  const Linear b = read_linear(atom->args[1]);
  if (atom->op == Op::Min || atom->op == Op::Max) {
    const bool needs_both = (atom->op == Op::Min) == (k > 0);
    return needs_both ? replaced(a) && replaced(b) : replaced(a) || replaced(b);
  }
  if (atom->op == Op::FloorMod && k < 0) return bounds(b).low >= 0 && replaced(b - 1);
  if (atom->op != Op::FloorDiv || !b.is_constant() || b.constant <= 0 || k % b.constant != 0) {
    return false;
  }
  // a / n * n is a less its remainder.
  const Congruence known = congruence(a);
  const int64_t step = std::gcd(known.modulus, b.constant);
  const int64_t remainder = floor_mod(known.remainder, step) + (k > 0 ? b.constant - step : 0);
  return non_negative(rest + (a - remainder) * (k / b.constant), depth);
}

bool Facts::non_negative(const Linear& sum, int depth) const {
  const Interval range = bounds(sum);
  if (range.low >= 0) return true;
  if (range.high < 0 || sum.is_constant()) return false;
  // A sum that moves in steps is non-negative as soon as it is above the last negative step.
  const Congruence steps = congruence(sum);
  const int64_t slack = steps.modulus == 0 ? 0 : steps.modulus - 1 - steps.remainder;
  if (!unbounded(range.low) && range.low + slack >= 0) return true;
  if (depth == 0) return false;
  const Linear relaxed = sum + slack;
  return std::ranges::any_of(
      sum.terms, [&](const Term& term) { return non_negative_without(relaxed, term, depth - 1); });
}

}  // namespace tilewright
