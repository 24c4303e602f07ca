#include "cuda/descriptors.h"

#include <algorithm>

#include "expr/linear.h"
#include "ir/walk.h"

namespace tilewright {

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
    return rewrite_exprs({stmt}, hoist);
  });
  return bases;
}

}  // namespace tilewright
