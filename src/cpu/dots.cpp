#include "cpu/dots.h"

#include <algorithm>
#include <map>
#include <utility>

#include "cpu/vectors.h"

namespace tilewright::cpu {
namespace {

constexpr uint32_t kEachByte = 0x01010101;

bool has_dot(const Expr& e) {
  return any_node(e, [](const Expr& node) { return node->op == Op::DotU8I8; });
}

/// To broadcast a word again costs less than to keep it in a register that then spills; and VNNI
/// does that within the product.
Expr read_anew(const Expr& b, Cpu cpu) {
  const bool is_loaded =
      b->op == Op::Splat && b->args[0]->op == Op::Load && b->args[0]->buffer->in_memory();
  return is_loaded && cpu.is_x86() ? make_expr(Op::Splat, b.type(), {b->args[0], true}) : b;
}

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

  /// Each step is a statement of its own. Of one expression, gcc computes all the products first.
  Block run(const Stmt& stmt) {
    loc_ = stmt.loc();
    const Stmt last = map_exprs(stmt, [&](const Expr& e) { return split(e); });
    steps_.push_back(last);
    return std::exchange(steps_, {});
  }

 private:
  /// What may not be evaluated at all stays as it is.
  Expr split(const Expr& e) {
    if (e->op == Op::DotU8I8 && e.type().lanes == cpu_.lanes()) return chain(e);
    if (!has_dot(e) || (e->op == Op::Select && e->args[0].type().lanes == 1)) return e;
    std::vector<Expr> args;
    for (const Expr& arg : e->args) args.push_back(split(arg));
    return make_expr(e->op, e.type(), std::move(args), e->buffer);
  }

  struct Term {
    Expr a, b;
  };

  /// Sums in 16 bits, of products whose unsigned factors add up to at most `size`.
  struct Halves {
    uint32_t weight, size = 0;
    Expr sums;
  };

  Expr word(uint32_t bits) const { return splat(make_int(u32, bits), cpu_.lanes()); }
  uint32_t largest(const Expr& a) const { return PossibleBits::in_any_byte(bits_(a)); }

  /// A dot product whose sum is another, and so on.
  Expr chain(Expr sum) {
    std::vector<Term> terms;
    for (; sum->op == Op::DotU8I8; sum = sum->args[0])
      terms.insert(terms.begin(), {split(sum->args[1]), read_anew(split(sum->args[2]), cpu_)});
    sum = split(sum);
    if (cpu_.has(Cpu::NeonDot)) return as_signed(sum, terms);

    Halves low{1};
    Halves high{16};
    for (const auto& [a, b] : terms) {
      if (largest(a) < 128) {
        add(sum, low, a, b);
        continue;
      }
      const Expr shared = bind_new("bytes", b, steps_, loc_);
      add(sum, low, operate(Op::And, a, word(15 * kEachByte)), shared);
      add(sum, high, operate(Op::And, operate(Op::Shr, a, word(4)), word(15 * kEachByte)), shared);
    }
    widen(sum, low);
    widen(sum, high);
    return sum;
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

  void add(Expr& sum, Halves& halves, const Expr& a, const Expr& b) {
    constexpr uint32_t kMost = 128;  // Twice 128 times this is the range of 16 bits.
    if (halves.size + largest(a) > kMost) widen(sum, halves);
    const Expr pairs = operate(Op::DotPairs, a, b);
    halves.size += largest(a);
    halves.sums = bind_new(
        "halves", halves.sums.defined() ? operate(Op::AddHalves, halves.sums, pairs) : pairs,
        steps_, loc_);
  }

  void widen(Expr& sum, Halves& halves) {
    if (!halves.sums.defined()) return;
    const Expr weights = word(halves.weight * 0x10001);
    sum = bind_new("sum", make_expr(Op::DotI16, sum.type(), {sum, halves.sums, weights}), steps_,
                   loc_);
    halves = {halves.weight};
  }

  PossibleBits bits_;
  Cpu cpu_;
  Block steps_;
  Loc loc_;
};

}  // namespace

Block split_dots(const Block& body, Cpu cpu) {
  const auto is_dot = [](const Expr& e) { return e->op == Op::DotU8I8; };
  if (cpu.lanes() == 1 || !any_node(body, is_dot)) return body;
  if (cpu.has(Cpu::Avx512Vnni)) {
    return rewrite_exprs(body, [&](const Expr& e) {
      if (!is_dot(e) || e.type().lanes != cpu.lanes()) return e;
      return make_expr(e->op, e.type(), {e->args[0], e->args[1], read_anew(e->args[2], cpu)});
    });
  }
  Splitter splitter(body, cpu);
  return rewrite(body, [&](const Stmt& stmt) -> Replacement {
    if (stmt.as<Let>() == nullptr && stmt.as<Store>() == nullptr) return std::nullopt;
    return splitter.run(stmt);
  });
}

}  // namespace tilewright::cpu
