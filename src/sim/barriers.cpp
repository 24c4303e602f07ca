#include "sim/barriers.h"

#include <algorithm>

#include "support/check.h"

namespace tilewright::sim {
namespace {

constexpr int64_t kMbarrierLimit = 1 << 20;

int expected_warps(const ThreadBlock& block, const NamedBarrier& barrier) {
  return barrier.expected == 0 ? block.live_warps : barrier.expected;
}

void open_if_full(ThreadBlock& block, NamedBarrier& barrier) {
  if (barrier.arrived.empty() || std::ssize(barrier.arrived) < expected_warps(block, barrier))
    return;
  for (Warp* warp : barrier.arrived) warp->barrier_vote = barrier.vote;
  barrier = {};
}

}  // namespace

void arrive_at_barrier(Warp& warp, int64_t id, int64_t threads, bool vote) {
  warp.require_converged("a barrier");
  ThreadBlock& block = warp.block;
  if (id < 0 || id >= std::ssize(block.barriers)) throw Fault(format("there is no barrier {}", id));
  if (threads < 0 || threads > 1024 || threads % kLanes != 0) {
    throw Fault(format("a barrier counts whole warps, not {} threads", threads));
  }
  NamedBarrier& barrier = block.barriers[id];
  const int expected = expected_warps(block, barrier);
  barrier.expected = static_cast<int>(threads / kLanes);
  if (!barrier.arrived.empty() && expected != expected_warps(block, barrier)) {
    throw Fault(format("barrier {} is awaited by {} threads and by {} at once", id,
                       kLanes * expected, kLanes * expected_warps(block, barrier)));
  }
  warp.barrier_vote.reset();
  barrier.arrived.push_back(&warp);
  barrier.vote |= vote;
  open_if_full(block, barrier);
}

std::optional<bool> wait_at_barrier(Warp& warp, int64_t id) {
  if (!warp.barrier_vote) warp.wait = {Wait::Barrier, static_cast<uint32_t>(id)};
  return warp.barrier_vote;
}

void leave_barriers(ThreadBlock& block) {
  --block.live_warps;
  for (NamedBarrier& barrier : block.barriers) open_if_full(block, barrier);
}

void init_mbarrier(Warp& warp, const Access& barrier, Value arrivals) {
  const Register addresses = shared_addresses(warp, barrier, warp.active);
  for_each_lane(warp.active, [&](int lane) {
    const int64_t count = warp.integer(arrivals, lane);
    if (count < 1 || count >= kMbarrierLimit) {
      warp.fail(lane, format("an mbarrier cannot expect {} arrivals", count));
    }
    warp.block.mbarriers[addresses.lanes[lane]] = {barrier.str(warp, lane), count, count};
  });
}

Register find_mbarriers(const Warp& warp, const Access& barrier) {
  const Register addresses = shared_addresses(warp, barrier, warp.active);
  for_each_lane(warp.active, [&](int lane) {
    if (warp.block.mbarriers.contains(addresses.lanes[lane])) return;
    warp.fail(lane,
              format("mbarrier `{}` is used before it is initialised", barrier.str(warp, lane)));
  });
  return addresses;
}

void signal(Mbarrier& barrier, int64_t arrivals, int64_t bytes) {
  barrier.bytes += bytes;
  barrier.pending -= arrivals;
  if (barrier.pending < 0) {
    throw Fault(format("mbarrier `{}` gets more than its {} arrivals in one phase", barrier.name,
                       barrier.expected));
  }
  if (std::abs(barrier.bytes) >= kMbarrierLimit) {
    throw Fault(format("mbarrier `{}` cannot count {} bytes", barrier.name, barrier.bytes));
  }
  if (barrier.pending > 0 || barrier.bytes != 0) return;
  ++barrier.phase;
  barrier.pending = barrier.expected;
}

void wait_at_mbarrier(Warp& warp, const Access& barrier, Value parity) {
  const Register addresses = find_mbarriers(warp, barrier);
  warp.require_defined(warp.undefined(parity), "a parity");
  for_each_lane(warp.active, [&](int lane) {
    const uint32_t address = addresses.lanes[lane];
    const int64_t phase = warp.block.mbarriers[address].phase;
    if (((phase ^ warp.integer(parity, lane)) & 1) == 0) warp.wait = {Wait::Mbarrier, address};
  });
}

bool deliver(ThreadBlock& block) {
  for (const auto& warp : block.warps) {
    if (warp->wait.kind != Wait::Mbarrier) continue;
    const Mbarrier& barrier = block.mbarriers[warp->wait.object];
    const int64_t phase = barrier.phase;
    const auto lands = [&](const Delivery& delivery) {
      if (delivery.barrier != warp->wait.object || barrier.phase != phase) return false;
      try {
        delivery.land();
      } catch (const Fault& fault) {
        warp->fail(first_lane(warp->active), fault.what());
      }
      return true;
    };
    if (std::erase_if(block.deliveries, lands) > 0) return true;
  }
  return false;
}

std::string describe_wait(const Warp& warp) {
  if (warp.wait.kind == Wait::Barrier) {
    const NamedBarrier& barrier = warp.block.barriers[warp.wait.object];
    return format("at barrier {}, which {} of {} warps have reached", warp.wait.object,
                  barrier.arrived.size(), expected_warps(warp.block, barrier));
  }
  if (warp.wait.kind != Wait::Mbarrier) return "in a loop that changes nothing";
  const Mbarrier& barrier = warp.block.mbarriers[warp.wait.object];
  return format("for phase {} of mbarrier `{}`, which lacks {} of {} arrivals and {} bytes",
                barrier.phase, barrier.name, barrier.pending, barrier.expected, barrier.bytes);
}

}  // namespace tilewright::sim
