#include "passes/dependence.h"

#include <algorithm>
#include <map>

namespace tilewright {

Dependence::Dependence(const Block& body, const Expr& thread,
                       FunctionRef<bool(const Buffer&)> is_source)
    : dependent_{thread.get()} {
  for (const Buffer& buffer : storages(body)) {
    if (is_source(buffer)) dependent_.insert(buffer.get());
  }
  for (size_t known = 0; known != dependent_.size();) {
    known = dependent_.size();
    scan(body, 0, false);
  }
}

bool Dependence::of(const Expr& e) const {
  return any_node(e, [&](const Expr& node) {
    return node->op == Op::Load ? of(node->buffer) : dependent_.contains(node.get());
  });
}

bool Dependence::jumps_dependently(const Block& block, bool dependent) const {
  return std::ranges::any_of(block, [&](const Stmt& stmt) {
    if (stmt.as<Jump>() != nullptr) return dependent;
    if (stmt.as<If>() == nullptr && stmt.as<Role>() == nullptr) return false;
    bool found = false;
    for_each_block(stmt, [&](const Block& inner) {
      found = found || jumps_dependently(inner, dependent || steers(stmt));
    });
    return found;
  });
}

bool Dependence::steers(const Stmt& stmt) const {
  if (const auto* branch = stmt.as<If>()) return of(branch->condition);
  if (const auto* loop = stmt.as<For>())
    return of(loop->extent) || jumps_dependently(loop->body, false);
  if (const auto* loop = stmt.as<While>()) {
    return of(loop->condition) || jumps_dependently(loop->body, false);
  }
  return stmt.as<Role>() != nullptr || stmt.as<Parallel>() != nullptr;
}

void Dependence::scan(const Block& block, int depth, bool in_parallel) {
  for (const Stmt& stmt : block) {
    const auto* parallel = stmt.as<Parallel>();
    if (const auto* let = stmt.as<Let>(); let != nullptr && of(let->value)) add(let->var);
    if (const auto* call = stmt.as<Call>(); call != nullptr && call->result.defined())
      add(call->result);
    if (const auto* allocate = stmt.as<Allocate>()) depths_[allocate->buffer.get()] = depth;
    if (parallel != nullptr) {
      for (const Expr& var : parallel->vars) add(var);
    }
    for_each_own_access(stmt, [&](const Access& access) {
      const Buffer& target = storage(access.buffer());
      // A collective operation leaves one value in each element of a fragment, whoever reads it.
      const bool is_private =
          target->scope == Scope::Local || (target->scope == Scope::Fragment && !in_parallel &&
                                            !is_collective(stmt) && !lends_registers(stmt));
      if (!access.writes || !is_private) return;
      const auto* store = stmt.as<Store>();
      if (store == nullptr || depth > depths_[target.get()] || of(store->value) ||
          of(store->target)) {
        dependent_.insert(target.get());
      }
    });
    for_each_block(stmt, [&](const Block& inner) {
      scan(inner, depth + (steers(stmt) ? 1 : 0), in_parallel || parallel != nullptr);
    });
  }
}

Dependence thread_dependence(const Block& body, const Place& top) {
  struct Use {
    ThreadRange threads;
    bool writes;
  };
  std::map<Buffer, std::vector<Use>> uses;
  walk(body, top, [&](const Stmt& stmt, const Place& place) {
    for_each_own_access(stmt, [&](const Access& access) {
      if (access.buffer()->scope == Scope::Local)
        uses[storage(access.buffer())].push_back({place.threads, access.writes});
    });
  });
  // A store must reach all the threads of any load.
  const auto differs_by_role = [&](const Buffer& buffer) {
    const std::vector<Use>& all = uses[buffer];
    return std::ranges::any_of(all, [&](const Use& store) {
      return store.writes && std::ranges::any_of(all, [&](const Use& load) {
               return !load.writes && !store.threads.contains(load.threads);
             });
    });
  };
  const Block without_roles = rewrite(body, [](const Stmt& stmt) -> Replacement {
    const auto* role = stmt.as<Role>();
    return role != nullptr && !jumps_out(role->body) ? Replacement(role->body) : std::nullopt;
  });
  return {without_roles, top.thread, differs_by_role};
}

}  // namespace tilewright
