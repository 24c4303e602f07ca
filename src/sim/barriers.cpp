#include "sim/barriers.h"

#include "support/check.h"

namespace tilewright::sim {
namespace {

int64_t count(const NamedBarrier& barrier) { return std::ssize(barrier.arrived) + barrier.signals; }

int expected_warps(const ThreadBlock& block, const NamedBarrier& barrier) {
  return barrier.expected == 0 ? block.live_warps : barrier.expected;
}

/// Roles may meet from different lines. But if a warp turns out to have skipped a barrier, it has
/// most likely done so where that first happened.
void note_mismatch(ThreadBlock& block, const NamedBarrier& barrier) {
  const Warp& one = *barrier.arrived.front();
  for (const Warp* other : barrier.arrived) {
    if (block.first_mismatch || other->current->loc.line == one.current->loc.line) continue;
    block.first_mismatch =
        std::minmax(stamp(one, Unit::Thread, 1), stamp(*other, Unit::Thread, 1),
                    [](const Stamp& a, const Stamp& b) { return a.site < b.site; });
  }
}

void report_skipped(const ThreadBlock& block, const Warp& waiter) {
  const Code& code = waiter.code;
  const auto& mismatch = block.first_mismatch;
  const Stamp here = mismatch ? mismatch->first : stamp(waiter, Unit::Thread, 1);
  const int skipper = mismatch ? mismatch->second.owner : block.first_through->index;
  if (!block.grid.policy.wants(Check::Divergence, code.loc(here.site))) return;
  CheckError finding =
      make_finding(Check::Divergence, code.loc(here.site),
                   format("thread {} waits at this barrier, which thread {} skips ({} in `{}`)",
                          kLanes * here.owner, kLanes * skipper, block.str(), code.name));
  if (mismatch) {
    finding = std::move(finding).note(code.loc(mismatch->second.site),
                                      format("thread {} waits here instead", kLanes * skipper));
  }
  block.grid.policy.report(Check::Divergence, finding);
}

void open_if_full(ThreadBlock& block, NamedBarrier& barrier) {
  if (count(barrier) == 0 || count(barrier) < expected_warps(block, barrier)) return;
  if (barrier.expected == 0) {
    if (block.first_through != nullptr) report_skipped(block, *barrier.arrived.front());
    note_mismatch(block, barrier);
    barrier.clock.join(block.departed);
  }
  for (Warp* warp : barrier.arrived) {
    warp->barrier_vote = barrier.vote;
    warp->known.join(barrier.clock);
  }
  barrier = {};
}

}  // namespace

void arrive_at_barrier(Warp& warp, int64_t id, int64_t threads, bool vote, bool waits) {
  warp.require_converged("a barrier");
  ThreadBlock& block = warp.block;
  if (id < 0 || id >= std::ssize(block.barriers)) throw Fault(format("there is no barrier {}", id));
  if (threads < (waits ? 0 : 1) || threads > 1024 || threads % kLanes != 0) {
    throw Fault(format("a barrier counts whole warps, not {} threads", threads));
  }
  NamedBarrier& barrier = block.barriers[id];
  const int expected = expected_warps(block, barrier);
  barrier.expected = static_cast<int>(threads / kLanes);
  if (count(barrier) > 0 && expected != expected_warps(block, barrier)) {
    throw Fault(Check::Divergence,
                format("barrier {} is awaited by {} threads and by {} at once", id,
                       kLanes * expected, kLanes * expected_warps(block, barrier)));
  }
  warp.barrier_vote.reset();
  waits ? barrier.arrived.push_back(&warp) : void(++barrier.signals);
  barrier.vote |= vote;
  release(warp, warp.active, barrier.clock);
  open_if_full(block, barrier);
}

std::optional<bool> wait_at_barrier(Warp& warp, int64_t id) {
  if (!warp.barrier_vote) warp.wait = {Wait::Barrier, static_cast<uint32_t>(id)};
  return warp.barrier_vote;
}

void leave_barriers(Warp& warp) {
  ThreadBlock& block = warp.block;
  if (warp.live != 0 && block.first_through == nullptr) block.first_through = &warp;
  if (warp.live == 0) release(warp, 0, block.departed);
  --block.live_warps;
  for (NamedBarrier& barrier : block.barriers) open_if_full(block, barrier);
}

std::string describe_barrier_wait(const Warp& warp) {
  const NamedBarrier& barrier = warp.block.barriers[warp.wait.object];
  return format("at barrier {}, which {} of {} warps have reached", warp.wait.object,
                count(barrier), expected_warps(warp.block, barrier));
}

}  // namespace tilewright::sim
