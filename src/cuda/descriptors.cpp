#include "cuda/descriptors.h"

#include <algorithm>
#include <utility>

#include "expr/linear.h"
#include "ir/walk.h"

namespace tilewright {
namespace {

/// A descriptor is its low word, as an `i32`, joined to a constant high word. To add all constants
/// last, in 64 bits, takes one instruction, where a new pair of words takes three.
Expr with_constants_last(const Expr& descriptor) {
  if (descriptor->op != Op::Or) return descriptor;
  Expr low = descriptor->args[0];
  while (low->op == Op::Cast && low.type() != i32) low = low->args[0];
  Linear word = read_linear(low);
  const int64_t constants = descriptor->args[1]->integer + std::exchange(word.constant, 0);
  return make_expr(Op::Add, u64,
                   {make_expr(Op::Cast, u64, {word.build(i32)}), make_int(u64, constants)});
}

}  // namespace

std::vector<Binding> hoist_descriptors(Launch& kernel) {
  const auto varies = [&](const Expr& e) {
    return e->op == Op::Load || (e->op == Op::Var && !same(e, kernel.warp));
  };
  std::vector<Binding> bases;
  const auto base_for = [&](const Expr& value) {
    for (const Binding& base : bases) {
      if (same(base.value, value)) return base.var;
    }
    bases.push_back({make_var("tile"), value});
    return bases.back().var;
  };
  const auto hoist = [&](const Expr& e) {
    if (e->op != Op::Cast || e.type() != u32 || e->args[0].type() != i32) return e;
    const Linear word = read_linear(e->args[0]);
    Linear fixed;
    for (const auto& [atom, coefficient] : word.terms) {
      if (!any_node(atom, varies)) fixed.add(Linear(atom), coefficient);
    }
    if (fixed.is_constant()) return e;
    return cast(u32, (word - fixed + Linear(base_for(fixed.build(i32)))).build(i32));
  };
  kernel.body = rewrite(kernel.body, [&](const Stmt& stmt) -> Replacement {
    if (!is_call(stmt, Intrinsic::Wgmma)) return {};
    Call call = *rewrite_exprs({stmt}, hoist).front().as<Call>();
    // These are so short that issue slots set the pace. Others lose by the longer first sum.
    if (call.matrix.n <= 64 && call.args[1]->op == Op::Address)
      call.args[2] = with_constants_last(call.args[2]);
    return Block{{std::move(call), stmt.loc()}};
  });
  return bases;
}

}  // namespace tilewright
