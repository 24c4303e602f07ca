#include "cpu/block_order.h"

#include <numeric>

#include "passes/units.h"
#include "support/check.h"

namespace tilewright::cpu {
namespace {

/// The indices along one axis, in all accesses: a function of the block, plus a bounded rest.
struct Stripe {
  std::optional<Linear> start;
  Interval rest{Interval::kNone, -Interval::kNone};
  bool is_regular = true;

  void add(const Linear& own, Interval more) {
    is_regular = is_regular && more.fits_i32() && (!start || *start == own);
    start = own;
    rest = {std::min(rest.low, more.low), std::max(rest.high, more.high)};
  }

  /// A number in which any two blocks that meet along this axis agree.
  Expr key() const {
    if (!is_regular || start->terms.empty()) return 0;
    int64_t step = 0;
    for (const Term& term : start->terms) step = std::gcd(step, term.coefficient);
    return step > rest.high - rest.low ? simplify(start->build(i32) / step) : 0;
  }
};

/// Whether the keys tell the block: alone, or as a quotient and its remainder.
bool tell(const std::vector<Expr>& keys, const Expr& number, const Facts& facts, int depth) {
  const auto is_key = [&](const Expr& e) {
    return std::ranges::any_of(keys, [&](const Expr& key) { return facts.proves(key == e); });
  };
  if (is_key(number)) return true;
  return depth > 0 && std::ranges::any_of(keys, [&](const Expr& key) {
           return any_node(key, [&](const Expr& e) {
             if (e->op != Op::FloorDiv && e->op != Op::FloorMod) return false;
             return is_key(number % e->args[1]) &&
                    tell(keys, number / e->args[1], facts, depth - 1);
           });
         });
}

bool has_separate_parts(const Buffer& tensor, const Launch& kernel, const Place& top) {
  const Expr& block = kernel.block[0];
  std::set<const void*> inner = bound_in(kernel.body);
  walk(kernel.body, [&](const Stmt& stmt) {
    for (const Expr& var :
         stmt.as<Parallel>() != nullptr ? stmt.as<Parallel>()->vars : std::vector<Expr>())
      inner.insert(var.get());
  });
  const auto varies = [&](const Expr& e) { return e->op == Op::Load || inner.contains(e.get()); };

  std::vector<Stripe> stripes(tensor->shape.size());
  bool is_plain = true;
  walk(kernel.body, top, [&](const Stmt& stmt, const Place& place) {
    for_each_own_access(stmt, [&](const Access& access) {
      if (storage(access.buffer()) != tensor) return;
      is_plain = is_plain && access.buffer() == tensor && stmt.as<Gemm>() == nullptr;
      for (size_t axis = 0; is_plain && axis < stripes.size(); ++axis) {
        const Linear index = read_linear(access.element->args[axis]);
        Linear own;
        for (const Term& term : index.terms) {
          if (uses(term.atom, block) && !any_node(term.atom, varies))
            own.add(Linear(term.atom), term.coefficient);
        }
        stripes[axis].add(own, place.facts.bounds(index - own));
      }
    });
  });
  if (!is_plain) return false;
  std::vector<Expr> keys;
  for (const Stripe& stripe : stripes) keys.push_back(stripe.key());
  return tell(keys, block, top.facts, 3);
}

}  // namespace

void keep_block_order(Launch& kernel, const Context& context) {
  if (!kernel.units.empty() || context.top.facts.proves(kernel.grid[0] <= 1)) return;
  const std::vector<Access> all = accesses(kernel.body);
  for (const Buffer& tensor : storages(kernel.body)) {
    const auto is_used = [&](bool Access::*way) {
      return std::ranges::any_of(all, [&](const Access& a) {
        return storage(a.buffer()) == tensor && a.*way && !a.atomic;
      });
    };
    if (tensor->scope != Scope::Global || !is_used(&Access::reads) || !is_used(&Access::writes) ||
        has_separate_parts(tensor, kernel, context.top)) {
      continue;
    }
    context.remark(kernel.loc, format("the blocks run one after another, because one may write a "
                                      "part of `{}` that another reads",
                                      tensor->name));
    return share_blocks(kernel, 1);
  }
}

}  // namespace tilewright::cpu
