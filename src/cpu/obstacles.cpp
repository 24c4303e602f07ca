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
    if (info(call->intrinsic).operands != "avc" || changing.of(call->args[0])) return false;
    return call->intrinsic != AtomicAdd || is_const(call->args[1], 0);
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

/// Whether some threads of a role may wait here while the others go on to release them.
bool waits_apart(const Stmt& stmt, const Dependence& varying, bool has_signals) {
  const auto is_named = [](const Stmt& s) { return is_any(s, {Barrier, BarrierSignal}); };
  if (is_named(stmt)) return has_signals && varying.of(stmt.as<Call>()->args[0]);
  if (stmt.as<Role>() != nullptr || !varying.steers(stmt)) return false;
  if (stmt.as<Parallel>() == nullptr && any_stmt({stmt}, is_collective)) return false;
  return calls({stmt}, BarrierWait) || (has_signals && any_stmt({stmt}, is_named));
}

}  // namespace

std::optional<Remark> find_obstacle(const Launch& kernel) {
  const std::set<Buffer> written = effects(kernel.body).writes;
  const Dependence varying =
      thread_dependence(kernel.body, {{}, kernel.thread, {0, kernel.threads}});
  const bool has_signals = calls(kernel.body, BarrierSignal);
  std::optional<Remark> found;
  any_stmt(kernel.body, [&](const Stmt& stmt) {
    if (is_any(stmt,
               {RemoteArrive, RemoteLoad, RemoteStore, RemoteSend, ClusterArrive, ClusterWait})) {
      found = {stmt.loc(), "the blocks of a cluster work together here"};
    } else if (spins(stmt, written)) {
      found = {stmt.loc(), "this loop waits for another thread or block"};
    } else if (waits_apart(stmt, varying, has_signals)) {
      found = {stmt.loc(), "threads that are not a role use a barrier apart from the rest here"};
    }
    return found.has_value();
  });
  return found;
}

}  // namespace tilewright::cpu
