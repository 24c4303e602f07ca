#include "cpu/tasks.h"
#include "passes/dependence.h"

namespace tilewright::cpu {
namespace {

using enum Intrinsic;

/// Whether the loop goes on until another thread has changed some memory. `written` is what the
/// whole kernel stores to.
bool spins(const Stmt& stmt, const std::set<Buffer>& written) {
  if (stmt.as<While>() == nullptr) return false;
  const std::set<Buffer> own = effects({stmt}).writes;
  const auto is_own = [&](const Buffer& buffer) { return own.contains(buffer); };
  const Dependence changing({stmt}, Expr(), is_own);
  const auto polls = [&](const Stmt& inner) {
    const auto* call = inner.as<Call>();
    if (call == nullptr || !call->result.defined()) return false;
    if (call->intrinsic == BarrierTest) return true;
    if (info(call->intrinsic).operands != "avc") return false;
    const bool only_loads = is_any(inner, {AtomicAdd, AtomicOr}) && is_const(call->args[1], 0);
    return only_loads || (call->intrinsic != AtomicAdd && !changing.of(call->args[0]));
  };
  if (any_stmt({stmt}, polls)) return true;

  // A plain load polls too, if the loop does nothing that could end it.
  const auto advances = [&](const Stmt& inner) {
    const auto* store = inner.as<Store>();
    return is_collective(inner) || inner.as<Call>() != nullptr ||
           (store != nullptr && (store->target->buffer->in_memory() || changing.of(store->value)));
  };
  const auto is_shared = [&](const Buffer& b) { return b->in_memory() && written.contains(b); };
  return !any_stmt({stmt}, advances) && std::ranges::any_of(storages({stmt}), is_shared);
}

/// A statement that waits at a barrier, or arrives there.
struct Visit {
  Stmt stmt;
  ThreadRange threads;
  const Block* divergent;  ///< The innermost around it that only some of those threads may enter.
  Interval ids;            ///< Of a named barrier. That of `SyncThreads` is 0.
  bool varies;             ///< Whether its threads may name different barriers, or phases.

  bool is_named() const { return is_any(stmt, {SyncThreads, Barrier, BarrierSignal}); }
  bool waits() const { return is_any(stmt, {SyncThreads, Barrier, BarrierWait}); }
};

void find_visits(const Block& block, Place place, const Block* divergent, const Dependence& varying,
                 std::vector<Visit>& visits) {
  for (const Stmt& stmt : block) {
    if (is_any(stmt,
               {SyncThreads, Barrier, BarrierSignal, BarrierWait, BarrierArrive, BarrierExpect})) {
      const std::vector<Expr>& args = stmt.as<Call>()->args;
      const bool varies = std::ranges::any_of(args, [&](const Expr& e) { return varying.of(e); });
      const Expr id = is_any(stmt, {Barrier, BarrierSignal}) ? args[0] : 0;
      visits.push_back({stmt, place.threads, divergent, place.facts.bounds(id), varies});
    }
    // All threads must agree on the way to a tile operation.
    const bool diverges = stmt.as<Role>() == nullptr && varying.steers(stmt) &&
                          (stmt.as<Parallel>() != nullptr || !any_stmt({stmt}, is_collective));
    for_each_block(stmt, [&](const Block& inner) {
      find_visits(inner, place.inside(stmt, inner), diverges ? &inner : divergent, varying, visits);
    });
    place.pass(stmt);
  }
}

/// The threads of a role go through its statements together, and through the sides of a branch one
/// after the other. This is whether that may keep `other` from ending a wait at `own`, or let the
/// wait end too soon.
bool needs_own_pace(const Visit& own, const Visit& other) {
  if (own.is_named() != other.is_named()) return false;
  if (!own.is_named()) {
    if (!own.waits()) return false;
    const auto barriers = [](const Visit& visit) {
      return storage(visit.stmt.as<Call>()->args[0]->buffer);
    };
    return own.divergent != nullptr ||
           (own.varies && other.varies && is_call(other.stmt, BarrierArrive) &&
            own.threads.contains(other.threads) && barriers(own) == barriers(other));
  }
  if (own.ids.high < other.ids.low || other.ids.high < own.ids.low) return false;
  if (own.varies && (own.threads != other.threads || !other.waits())) return true;
  if (own.divergent == nullptr) return false;
  if (is_call(own.stmt, SyncThreads) && other.divergent == nullptr) return false;
  return own.divergent != other.divergent || !other.waits();
}

}  // namespace

std::optional<Remark> find_obstacle(const Launch& kernel) {
  const std::set<Buffer> written = effects(kernel.body).writes;
  const Place top = entry_of(kernel, {});
  const Dependence varying = thread_dependence(kernel.body, top);
  std::optional<Remark> found;
  any_stmt(kernel.body, [&](const Stmt& stmt) {
    if (is_any(stmt,
               {RemoteArrive, RemoteLoad, RemoteStore, RemoteSend, ClusterArrive, ClusterWait})) {
      found = {stmt.loc(), "the blocks of a cluster work together here"};
    } else if (spins(stmt, written)) {
      found = {stmt.loc(), "a thread waits here for another thread or block"};
    }
    return found.has_value();
  });
  if (found) return found;

  std::vector<Visit> visits;
  find_visits(kernel.body, top, nullptr, varying, visits);
  for (const Visit& own : visits) {
    if (std::ranges::any_of(visits, [&](const Visit& other) { return needs_own_pace(own, other); }))
      return Remark{own.stmt.loc(),
                    "threads that are not a role use a barrier apart from the rest here"};
  }
  return std::nullopt;
}

}  // namespace tilewright::cpu
