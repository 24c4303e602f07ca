#include "cpu/hoist.h"

#include <algorithm>

namespace tilewright::cpu {
namespace {

class Hoister {
 public:
  explicit Hoister(const Stmt& loop) : inner_(bound_in({loop})), loc_(loop.loc()) {}

  /// Nothing without a load can trap, so it may be computed even if the loop would not have.
  Expr operator()(const Expr& e) {
    if (e->args.empty()) return e;
    if (is_invariant(e) && e.type().lanes == 1 && e->op != Op::Address)
      return e->size <= 3 ? e : named(e);
    std::vector<Expr> args;
    for (const Expr& arg : e->args)
      args.push_back(is_access(e) && args.empty() ? offset(arg) : (*this)(arg));
    return make_expr(e->op, e.type(), std::move(args), e->buffer);
  }

  Block bindings;

 private:
  bool is_invariant(const Expr& e) const {
    return !e->has_load && !any_node(e, [&](const Expr& node) {
      return inner_.contains(node.get()) || node->op == Op::Address;
    });
  }

  Expr named(const Expr& e) {
    for (const Stmt& earlier : bindings) {
      if (same(earlier.as<Let>()->value, e)) return earlier.as<Let>()->var;
    }
    return bindings.emplace_back(Let{make_var("fixed", e.type()), e}, loc_).as<Let>()->var;
  }

  Expr offset(const Expr& e) {
    const Linear sum = read_linear(e);
    Linear fixed;
    Linear rest = sum.constant;
    for (const Term& term : sum.terms) {
      const bool is_fixed = is_invariant(term.atom);
      (is_fixed ? fixed : rest)
          .add(Linear(is_fixed ? term.atom : (*this)(term.atom)), term.coefficient);
    }
    return (rest + read_linear((*this)(fixed.build(i64)))).build(i64);
  }

  std::set<const void*> inner_;
  Loc loc_;
};

}  // namespace

/// Outer loops go first, so that everything moves as far out as it can.
Block hoist_invariants(const Block& body) {
  Block result;
  for (Stmt stmt : body) {
    if (stmt.as<For>() != nullptr) {
      Hoister hoister(stmt);
      stmt = map_blocks(stmt, [&](const Block& trip) {
        return rewrite(trip, [&](const Stmt& inner) {
          return Block{map_exprs(inner, [&](const Expr& e) { return hoister(e); })};
        });
      });
      append(result, hoister.bindings);
    }
    result.push_back(map_blocks(stmt, hoist_invariants));
  }
  return result;
}

}  // namespace tilewright::cpu
