// The loops that the builder makes of a tile operation.
#pragma once

#include "expr/facts.h"
#include "ir/stmt.h"

namespace tilewright {

/// Global accesses are checked anyway. A tile operation also clips what it does to other buffers.
inline Expr inside(const Expr& address, const std::vector<int>& axes) {
  Expr condition = true;
  if (address->buffer->scope == Scope::Global) return condition;
  for (const int axis : axes) {
    const Expr& index = address->args[axis];
    condition = condition && index >= 0 && index < address->buffer->shape[axis];
  }
  return condition;
}

/// A loop nest over some extents, made constant where a tile's shape bounds them.
struct Nest {
  std::vector<Expr> vars;
  std::vector<Expr> extents;
  Expr live = true;
  Facts facts;

  void add(const Expr& extent, const Expr& bound) {
    const Expr trips = extent.as_int() || !bound.defined() ? extent : bound;
    vars.push_back(
        make_var(std::string(1, static_cast<char>('i' + vars.size() % 6)), trips.type()));
    extents.push_back(trips);
    facts.add_range(vars.back(), trips);
    live = live && vars.back() < extent;
  }

  Stmt guarded(const Expr& condition, Stmt action) const {
    const Expr needed = facts.simplify(live && condition);
    const Loc loc = action.loc();
    return is_const(needed, 1) ? action : Stmt(If{needed, {std::move(action)}}, loc);
  }
};

}  // namespace tilewright
