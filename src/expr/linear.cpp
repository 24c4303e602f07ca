#include "expr/linear.h"

#include <algorithm>

namespace tilewright {
namespace {

int64_t multiply_add(int64_t a, int64_t b, int64_t c) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b) +
                              static_cast<uint64_t>(c));
}

}  // namespace

const Expr* Linear::as_atom() const {
  return constant == 0 && terms.size() == 1 && terms[0].coefficient == 1 ? &terms[0].atom : nullptr;
}

int64_t Linear::coefficient(const Expr& atom) const {
  for (const Term& term : terms) {
    if (same(term.atom, atom)) return term.coefficient;
  }
  return 0;
}

Linear& Linear::add(const Linear& other, int64_t times) {
  constant = multiply_add(other.constant, times, constant);
  for (const Term& term : other.terms) {
    auto at = std::ranges::partition_point(
        terms, [&](const Term& known) { return compare(known.atom, term.atom) < 0; });
    if (at == terms.end() || !same(at->atom, term.atom)) at = terms.insert(at, {term.atom, 0});
    at->coefficient = multiply_add(term.coefficient, times, at->coefficient);
    if (at->coefficient == 0) terms.erase(at);
  }
  return *this;
}

Expr Linear::build(Type type) const {
  Expr sum;
  const auto extend = [&](Op op, Expr value) {
    sum = sum.defined() ? make_expr(op, type, {sum, std::move(value)}) : std::move(value);
  };
  const auto multiple = [&](const Expr& atom, int64_t k) {
    return fold(Op::Mul, type, {cast(type, atom), make_int(type, k)});
  };
  for (const Term& term : terms) {
    if (term.coefficient > 0) extend(Op::Add, multiple(term.atom, term.coefficient));
  }
  const bool leads = !sum.defined();
  if (leads) sum = make_int(type, constant);
  for (const Term& term : terms) {
    if (term.coefficient < 0)
      extend(Op::Sub, multiple(term.atom, multiply_add(term.coefficient, -1, 0)));
  }
  if (leads || constant == 0) return sum;
  const bool subtracts = constant < 0 && constant > INT32_MIN;
  extend(subtracts ? Op::Sub : Op::Add, make_int(type, subtracts ? -constant : constant));
  return sum;
}

bool operator==(const Linear& a, const Linear& b) {
  return a.constant == b.constant &&
         std::ranges::equal(a.terms, b.terms, [](const Term& x, const Term& y) {
           return x.coefficient == y.coefficient && same(x.atom, y.atom);
         });
}

Linear read_linear(const Expr& e) {
  if (!is_index(e.type())) return Linear(e);
  switch (e->op) {
    case Op::Const: return e->integer;
    case Op::Add: return read_linear(e->args[0]) + read_linear(e->args[1]);
    case Op::Sub: return read_linear(e->args[0]) - read_linear(e->args[1]);
    case Op::Mul:
      if (const auto k = e->args[1].as_int()) return read_linear(e->args[0]) * *k;
      break;
    case Op::Cast:
      if (e->args[0].type() == i32) return read_linear(e->args[0]);
      break;
    default: break;
  }
  return Linear(e);
}

}  // namespace tilewright
