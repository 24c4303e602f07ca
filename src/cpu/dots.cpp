#include "cpu/dots.h"

#include <algorithm>
#include <map>

#include "cpu/vectors.h"

namespace tilewright::cpu {
namespace {

constexpr uint32_t kEachByte = 0x01010101;

/// The bits that a word may have set.
class PossibleBits {
 public:
  explicit PossibleBits(const Block& body) {
    walk(body, [&](const Stmt& stmt) {
      // Copies of a loop bind the same variable.
      if (const auto* let = stmt.as<Let>()) of_vars_[let->var.get()] |= (*this)(let->value);
    });
  }

  uint32_t operator()(const Expr& e) const {
    if (e.type().scalar() != u32) return ~0U;
    const auto of = [&](size_t i) { return (*this)(e->args[i]); };
    switch (e->op) {
      case Op::Const: return static_cast<uint32_t>(e->integer);
      case Op::Var: return of_vars_.contains(e.get()) ? of_vars_.at(e.get()) : ~0U;
      case Op::Splat: return of(0);
      case Op::And: return of(0) & of(1);
      case Op::Or:
      case Op::Xor: return of(0) | of(1);
      case Op::Shl:
      case Op::Shr: {
        const Expr& by = e->args[1]->op == Op::Splat ? e->args[1]->args[0] : e->args[1];
        const int64_t distance = by.as_int().value_or(-1);
        if (distance < 0 || distance > 31) return ~0U;
        return e->op == Op::Shl ? of(0) << distance : of(0) >> distance;
      }
      case Op::LookUpBytes: return in_any_byte(of(1) | of(2) | of(3) | of(4)) * kEachByte;
      default: return ~0U;
    }
  }

  static uint32_t in_any_byte(uint32_t bits) {
    return (bits | bits >> 8 | bits >> 16 | bits >> 24) & 255;
  }

 private:
  std::map<const ExprNode*, uint32_t> of_vars_;
};

class Splitter {
 public:
  Splitter(const Block& body, Cpu cpu) : bits_(body), cpu_(cpu) {}

  Expr operator()(const Expr& e) const {
    if (e->op == Op::DotU8I8 && e.type().lanes == cpu_.lanes() && cpu_.lanes() > 1) return chain(e);
    if (!any_node(e, [](const Expr& node) { return node->op == Op::DotU8I8; })) return e;
    std::vector<Expr> args;
    for (const Expr& arg : e->args) args.push_back((*this)(arg));
    return make_expr(e->op, e.type(), std::move(args), e->buffer);
  }

 private:
  struct Term {
    Expr a, b;
  };

  Expr word(uint32_t bits) const { return splat(make_int(u32, bits), cpu_.lanes()); }
  uint32_t largest(const Expr& a) const { return PossibleBits::in_any_byte(bits_(a)); }

  /// A dot product whose sum is another, and so on.
  Expr chain(Expr sum) const {
    std::vector<Term> terms;
    for (; sum->op == Op::DotU8I8; sum = sum->args[0])
      terms.insert(terms.begin(), {(*this)(sum->args[1]), (*this)(sum->args[2])});
    sum = (*this)(sum);
    if (cpu_.has(Cpu::NeonDot)) return as_signed(sum, terms);

    std::vector<Term> high;
    for (auto& [a, b] : terms) {
      if (largest(a) < 128) continue;
      high.push_back({operate(Op::And, operate(Op::Shr, a, word(4)), word(15 * kEachByte)), b});
      a = operate(Op::And, a, word(15 * kEachByte));
    }
    return in_halves(in_halves(sum, terms, 1), high, 16);
  }

  Expr as_signed(Expr sum, const std::vector<Term>& terms) const {
    const auto add = [&](const Expr& a, const Expr& b) {
      sum = make_expr(Op::DotI8, sum.type(), {sum, a, b});
    };
    for (const auto& [a, b] : terms) {
      if (largest(a) < 128) {
        add(a, b);
        continue;
      }
      add(operate(Op::Xor, a, word(128 * kEachByte)), b);
      for (int half = 0; half < 2; ++half) add(word(64 * kEachByte), b);
    }
    return sum;
  }

  Expr in_halves(Expr sum, const std::vector<Term>& terms, uint32_t weight) const {
    constexpr uint32_t kMost = 128;  // Twice 128 times this is the range of 16 bits.
    for (auto term = terms.begin(); term != terms.end();) {
      Expr halves;
      for (uint32_t size = 0; term != terms.end() && (size += largest(term->a)) <= kMost; ++term) {
        const Expr pairs = operate(Op::DotPairs, term->a, term->b);
        halves = halves.defined() ? operate(Op::AddHalves, halves, pairs) : pairs;
      }
      sum = make_expr(Op::DotI16, sum.type(), {sum, halves, word(weight * 0x10001)});
    }
    return sum;
  }

  PossibleBits bits_;
  Cpu cpu_;
};

}  // namespace

Block split_dots(const Block& body, Cpu cpu) {
  if (cpu.has(Cpu::Avx512Vnni) ||
      !any_node(body, [](const Expr& e) { return e->op == Op::DotU8I8; }))
    return body;
  const Splitter split(body, cpu);
  return rewrite(body, [&](const Stmt& stmt) { return Block{map_exprs(stmt, split)}; });
}

}  // namespace tilewright::cpu
