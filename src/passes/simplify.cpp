#include "passes/simplify.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace tilewright {
namespace {

/// It takes dozens of instructions, which the CUDA compiler would repeat for each use in a branch.
bool is_long_division(const Expr& e) {
  return (e->op == Op::FloorDiv || e->op == Op::FloorMod || e->op == Op::TruncDiv ||
          e->op == Op::TruncMod) &&
         e->args[1]->op != Op::Const;
}

class BlockSimplifier {
 public:
  Block run(const Block& block, Place here) {
    Block result;
    extend(result, block, here);
    return result;
  }

 private:
  void extend(Block& result, const Block& block, Place& here) {
    for (const Stmt& old : block) {
      const Stmt stmt = map_exprs(old, [&](const Expr& e) { return simplify(e, here); });
      if (dissolve(result, stmt, here)) continue;
      result.push_back(map_blocks(stmt, [&](const Block& inner) {
        return inner.empty() ? inner : run(inner, here.inside(stmt, inner));
      }));
      here.pass(stmt);
    }
  }

  Expr simplify(const Expr& e, const Place& here) const {
    const Expr known = values_.empty() ? e : rewrite(e, [&](const Expr& node) {
      if (node->op != Op::Var) return node;
      const auto found = values_.find(node.get());
      return found == values_.end() ? node : found->second;
    });
    return here.facts.simplify(known);
  }

  /// Puts what is left of `stmt` in `result`, if that is less than the statement.
  bool dissolve(Block& result, const Stmt& stmt, Place& here) {
    if (const auto* let = stmt.as<Let>()) {
      const Expr& value = let->value;
      const bool is_algebra =
          !value->has_load && is_small(value) && !any_node(value, [](const Expr& e) {
            return e.type().is_float() || e->op == Op::Address || is_long_division(e);
          });
      values_.erase(let->var.get());
      if (value->op > Op::Var && (let->opaque || !is_algebra)) return false;
      values_[let->var.get()] = value;
      return true;
    }
    if (const auto* branch = stmt.as<If>()) {
      const auto taken = branch->condition.as_int();
      if (taken) extend(result, *taken != 0 ? branch->then_body : branch->else_body, here);
      return taken.has_value();
    }
    if (const auto* loop = stmt.as<For>()) {
      values_.erase(loop->var.get());
      if (here.facts.bounds(loop->extent).high <= 0) return true;
      if (!is_const(loop->extent, 1) || loop->kind == LoopKind::Pipelined ||
          jumps_out(loop->body)) {
        return false;
      }
      values_[loop->var.get()] = make_zero(loop->var.type());
      extend(result, loop->body, here);
      return true;
    }
    if (const auto* loop = stmt.as<Parallel>()) {
      return std::ranges::any_of(loop->extents,
                                 [&](const Expr& e) { return here.facts.bounds(e).high <= 0; });
    }
    if (const auto* loop = stmt.as<While>()) return is_const(loop->condition, 0);
    if (is_call(stmt, Intrinsic::Assume)) return stmt.as<Call>()->args[0].as_int().has_value();
    return is_call(stmt, Intrinsic::Assert) && is_const(stmt.as<Call>()->args[0], 1);
  }

  std::unordered_map<const ExprNode*, Expr> values_;
};

/// Variables and private storages that something with an effect depends on.
class Liveness {
 public:
  explicit Liveness(const Block& body) {
    for (size_t known = ~size_t{0}; known != live_.size();) {
      known = live_.size();
      mark(body);
    }
  }

  Block sweep(const Block& block) {
    Block result;
    for (const Stmt& stmt : block) {
      if (!live_.contains(stmt.get()) && !names_live(stmt)) continue;
      const auto* call = stmt.as<Call>();
      if (call != nullptr && call->result.defined() && !live_.contains(call->result.get())) {
        Call unbound = *call;
        unbound.result = {};
        result.emplace_back(std::move(unbound), stmt.loc());
      } else {
        result.push_back(map_blocks(stmt, [&](const Block& inner) { return sweep(inner); }));
      }
    }
    return result;
  }

 private:
  bool names_live(const Stmt& stmt) const {
    const auto* allocate = stmt.as<Allocate>();
    return allocate != nullptr && live_.contains(allocate->buffer.get());
  }

  bool has_effect(const Stmt& stmt) const {
    if (const auto* let = stmt.as<Let>()) return live_.contains(let->var.get());
    if (const auto* store = stmt.as<Store>()) {
      const Buffer& target = storage(store->target->buffer);
      return target->in_memory() || live_.contains(target.get());
    }
    return stmt.as<Call>() != nullptr || stmt.as<Jump>() != nullptr ||
           stmt.as<While>() != nullptr || stmt.as<Gemm>() != nullptr ||
           stmt.as<Reduce>() != nullptr;
  }

  bool mark(const Block& block) {
    bool any = false;
    for (auto stmt = block.rbegin(); stmt != block.rend(); ++stmt) {
      bool needed = has_effect(*stmt);
      for_each_block(*stmt, [&](const Block& inner) { needed |= mark(inner); });
      any |= needed;
      if (!needed || !live_.insert(stmt->get()).second) continue;
      for_each_own_access(*stmt, [&](const Access& a) { live_.insert(storage(a.buffer()).get()); });
      for_each_expr(*stmt, [&](const Expr& e) {
        for_each_node(e, [&](const Expr& node) {
          if (node->op == Op::Var) live_.insert(node.get());
          if (node->buffer) live_.insert(storage(node->buffer).get());
        });
      });
    }
    return any;
  }

  std::unordered_set<const void*> live_;
};

}  // namespace

Block simplify(const Block& body, const Place& start) { return BlockSimplifier().run(body, start); }

Block remove_dead_code(const Block& body) { return Liveness(body).sweep(body); }

}  // namespace tilewright
