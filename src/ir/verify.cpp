#include "ir/verify.h"

#include <unordered_set>

#include "ir/print.h"
#include "ir/walk.h"
#include "support/check.h"

namespace tilewright {
namespace {

std::vector<const void*> bound_by(const Stmt& stmt) {
  if (const auto* let = stmt.as<Let>()) return {let->var.get()};
  if (const auto* call = stmt.as<Call>()) return {call->result.get()};
  if (const auto* allocate = stmt.as<Allocate>()) return {allocate->buffer.get()};
  if (const auto* loop = stmt.as<For>()) return {loop->var.get()};
  std::vector<const void*> vars;
  if (const auto* loop = stmt.as<Parallel>()) {
    for (const Expr& var : loop->vars) vars.push_back(var.get());
  }
  return vars;
}

class Verifier {
 public:
  Verifier(const Block& body, std::string_view pass) : pass_(pass) {
    walk(body, [&](const Stmt& stmt) {
      for (const void* name : bound_by(stmt)) bound_somewhere_.insert(name);
    });
  }

  void check(const Block& block) {
    const size_t outer = scope_.size();
    for (const Stmt& stmt : block) {
      for_each_expr(stmt, [&](const Expr& e) {
        for_each_node(e, [&](const Expr& node) { check(node, stmt); });
      });
      check_types(stmt);
      const size_t before = scope_.size();
      for (const void* name : bound_by(stmt)) {
        if (visible_.insert(name).second) scope_.push_back(name);
      }
      for_each_block(stmt, [&](const Block& body) { check(body); });
      if (stmt.as<For>() != nullptr || stmt.as<Parallel>() != nullptr) forget_after(before);
    }
    forget_after(outer);
  }

 private:
  void forget_after(size_t count) {
    for (; scope_.size() > count; scope_.pop_back()) visible_.erase(scope_.back());
  }

  void expect(bool condition, std::string_view what, const Stmt& stmt) const {
    if (!condition) internal_error(format("after {}, {} in\n{}", pass_, what, print({stmt})));
  }

  void check(const Expr& e, const Stmt& stmt) const {
    if (e->op == Op::Var) {
      expect(visible_.contains(e.get()) || !bound_somewhere_.contains(e.get()),
             "a variable is out of scope", stmt);
    } else if (is_access(e)) {
      expect(e->buffer->in_memory() || visible_.contains(storage(e->buffer).get()),
             "a buffer is not allocated", stmt);
      expect(e->args.size() - e->buffer->shape.size() <= 1, "an access has the wrong rank", stmt);
    } else if (e->args.size() >= 2) {
      expect(e->args.back().type() == e->args[e->args.size() - 2].type(), "operands differ in type",
             stmt);
    }
  }

  void check_types(const Stmt& stmt) const {
    if (const auto* let = stmt.as<Let>())
      expect(let->var.type() == let->value.type(), "a binding changes type", stmt);
    if (const auto* branch = stmt.as<If>())
      expect(branch->condition.type().is_bool(), "a condition is not boolean", stmt);
    if (const auto* store = stmt.as<Store>()) {
      expect(store->value.type().scalar() == store->target->buffer->type.scalar(),
             "a store changes type", stmt);
    }
  }

  std::string_view pass_;
  std::unordered_set<const void*> bound_somewhere_;
  std::unordered_set<const void*> visible_;
  std::vector<const void*> scope_;  ///< The same, in order of binding.
};

}  // namespace

void verify(const Launch& kernel, std::string_view pass) {
  Verifier(kernel.body, pass).check(kernel.body);
}

}  // namespace tilewright
