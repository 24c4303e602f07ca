#include "sim/mbarriers.h"

#include "support/check.h"

namespace tilewright::sim {
namespace {

constexpr int64_t kMostCounted = 1 << 20;

std::vector<Stamp>& arrivals(Mbarrier& barrier, int64_t phase) {
  return barrier.arrivals[phase % 3];
}

/// Lanes that act one after another share an entry.
void record(std::vector<Stamp>& stamps, const Stamp& stamp) {
  const bool joins = !stamps.empty() && stamps.back().owner == stamp.owner &&
                     stamps.back().block == stamp.block && stamps.back().unit == stamp.unit &&
                     stamps.back().time == stamp.time;
  joins ? void(stamps.back().lanes |= stamp.lanes) : stamps.push_back(stamp);
}

void check_not_lapped(const Warp& warp, const Mbarrier& barrier) {
  for (const Stamp& wait : barrier.waits) {
    const Loc& loc = warp.code.loc(wait.site);
    if (unordered(wait, barrier.gathering, *barrier.home) != wait.lanes ||
        !warp.grid.policy.wants(Check::Phase, loc)) {
      continue;
    }
    const std::string message = format(
        "phase {} of mbarrier `{}` can end before this wait for the phase before is over, and the "
        "wait would then hang (thread {} of {} in `{}`)",
        barrier.phase, barrier.name, kLanes * wait.owner + first_lane(wait.lanes),
        barrier.home->block.str(), warp.code.name);
    warp.grid.policy.report(
        Check::Phase,
        make_finding(Check::Phase, loc, message).note(warp.current->loc, "the phase ends here"));
  }
}

void check_not_early(const Warp& warp, int lane, Mbarrier& barrier, int64_t awaited) {
  if (awaited < 1) return;
  for (const Stamp& arrival : arrivals(barrier, awaited - 1)) {
    const bool is_own = arrival.unit == Unit::Thread && arrival.owner == warp.index &&
                        arrival.block == warp.block.number;
    if (is_own || unordered(arrival, warp, lane) == 0 || !warp.wants(Check::Phase)) continue;
    const std::string message = format(
        "this wait for phase {} of mbarrier `{}` can come before phase {} has ended, and would "
        "then take one phase for another",
        awaited, barrier.name, awaited - 1);
    warp.grid.policy.report(Check::Phase,
                            warp.finding(Check::Phase, lane, message)
                                .note(warp.code.loc(arrival.site), "that phase depends on this"));
  }
}

/// Adds to the bytes that the phase awaits, takes off the arrivals, and ends it if nothing is left.
void signal(Warp& warp, Mbarrier& barrier, int64_t count, int64_t bytes) {
  barrier.bytes += bytes;
  barrier.pending -= count;
  if (barrier.pending < 0) {
    throw Fault(Check::Phase, format("mbarrier `{}` gets more than its {} arrivals in one phase",
                                     barrier.name, barrier.expected));
  }
  if (std::abs(barrier.bytes) >= kMostCounted) {
    throw Fault(Check::Bytes,
                format("mbarrier `{}` cannot count {} bytes", barrier.name, barrier.bytes));
  }
  if (barrier.pending > 0 || barrier.bytes != 0) return;
  if (barrier.bytes_in_flight != 0) {
    warp.report(Check::Bytes, first_lane(warp.active) % kLanes,
                format("phase {} of mbarrier `{}` ends without the {} bytes that are on their way",
                       barrier.phase, barrier.name, barrier.bytes_in_flight));
  }
  check_not_lapped(warp, barrier);
  barrier.waits.clear();
  barrier.completed = barrier.gathering;
  barrier.pending = barrier.expected;
  ++barrier.time;
  arrivals(barrier, ++barrier.phase).clear();
}

/// Lands the work that reports to an mbarrier, until its phase ends. Returns whether there was any.
bool land_phase(ThreadBlock& block, uint32_t address) {
  const Mbarrier& barrier = block.mbarriers[address];
  const int64_t phase = barrier.phase;
  const auto lands = [&](const Delivery& delivery) {
    if (delivery.barrier != address || barrier.phase != phase) return false;
    delivery.land();
    return true;
  };
  return std::erase_if(block.deliveries, lands) > 0;
}

}  // namespace

void init_mbarrier(Warp& warp, const Access& barrier, Value arrivals) {
  const Register addresses = shared_addresses(warp, barrier, warp.active);
  auto& all = warp.block.mbarriers;
  for_each_lane(warp.active, [&](int lane) {
    const int64_t count = warp.integer(arrivals, lane);
    if (count < 1 || count >= kMostCounted) {
      warp.fail(Check::Instruction, lane, format("an mbarrier cannot expect {} arrivals", count));
    }
    Mbarrier& one = all.try_emplace(addresses.lanes[lane],
                                    Mbarrier{.number = static_cast<uint16_t>(all.size())})
                        .first->second;
    one = {.name = barrier.str(warp, lane),
           .number = one.number,
           .home = &warp,
           .time = one.time,
           .initialised = stamp(warp, Unit::Thread, 1U << lane),
           .expected = count,
           .pending = count};
  });
}

void fence_mbarriers(Warp& warp) {
  for (auto& [address, barrier] : warp.block.mbarriers) {
    const int lane = first_lane(barrier.initialised.lanes);
    barrier.is_fenced = barrier.is_fenced ||
                        unordered(barrier.initialised, warp,
                                  has(warp.active, lane) ? lane : first_lane(warp.active)) == 0;
  }
}

Register find_mbarriers(const Warp& warp, const Access& barrier) {
  const Register addresses = shared_addresses(warp, barrier, warp.active);
  for_each_lane(warp.active, [&](int lane) {
    const auto found = warp.addressed->mbarriers.find(addresses.lanes[lane]);
    if (found == warp.addressed->mbarriers.end()) {
      warp.fail(Check::Undefined, lane,
                format("mbarrier `{}` is used before it is initialised", barrier.str(warp, lane)));
    }
    const Stamp& start = found->second.initialised;
    if (unordered(start, warp, lane) == 0 || !warp.wants(Check::Race)) return;
    const std::string who = format("thread {}", kLanes * start.owner + first_lane(start.lanes));
    const std::string message =
        format("mbarrier `{}` is used while {} initialises it", found->second.name, who);
    warp.grid.policy.report(Check::Race,
                            warp.finding(Check::Race, lane, message)
                                .note(warp.code.loc(start.site), who + " initialises it here"));
  });
  return addresses;
}

namespace {

/// Visits each mbarrier that active lanes name, with those lanes.
void for_each_named(Warp& warp, const Access& barrier, FunctionRef<void(Mbarrier&, Mask)> visit) {
  const Register addresses = find_mbarriers(warp, barrier);
  for (Mask left = warp.active; left != 0;) {
    const uint32_t address = addresses.lanes[first_lane(left)];
    Mask alike = 0;
    for_each_lane(left,
                  [&](int lane) { alike |= addresses.lanes[lane] == address ? 1U << lane : 0; });
    left &= ~alike;
    visit(warp.addressed->mbarriers[address], alike);
  }
  ++warp.grid.changes;
}

void order_before_phase(Warp& warp, Mask lanes, Mbarrier& barrier) {
  record(arrivals(barrier, barrier.phase), stamp(warp, Unit::Thread, lanes));
  warp.addressed == &warp.block
      ? release(warp, lanes, barrier.gathering)
      : subscribe(barrier.gathering, warp.addressed->number, publish(warp));
}

}  // namespace

void arrive_at_mbarrier(Warp& warp, const Access& barrier, Value bytes, bool arrives) {
  warp.require_defined(bytes, "a byte count");
  for_each_named(warp, barrier, [&](Mbarrier& one, Mask lanes) {
    if (arrives) order_before_phase(warp, lanes, one);
    for_each_lane(lanes,
                  [&](int lane) { signal(warp, one, arrives ? 1 : 0, warp.integer(bytes, lane)); });
  });
}

void count_stored_bytes(Warp& warp, const Access& barrier, int bytes) {
  for_each_named(warp, barrier, [&](Mbarrier& one, Mask lanes) {
    order_before_phase(warp, lanes, one);
    for_each_lane(lanes, [&](int /*lane*/) { signal(warp, one, 0, -bytes); });
  });
}

void expect_arrival(Warp& warp, Mbarrier& barrier) { signal(warp, barrier, -1, 0); }

void arrive_for(const Stamp& work, Warp& warp, Mbarrier& barrier) {
  record(arrivals(barrier, barrier.phase), work);
  release(work, warp, barrier.gathering);
  signal(warp, barrier, 1, 0);
}

Stamp start_transfer(Warp& warp, int lane, Mbarrier& barrier, int bytes) {
  if (!barrier.is_fenced) {
    warp.report(
        Check::Fence, lane,
        format("TMA signals mbarrier `{}`, with no fence since it was initialised", barrier.name));
  }
  Stamp work = stamp(warp, Unit::TensorLoad, 1);
  work.owner = barrier.number;
  work.block = barrier.home->block.number;
  work.time = barrier.time + 1;
  record(arrivals(barrier, barrier.phase), work);
  release(work, warp, barrier.gathering);
  barrier.bytes_in_flight += bytes;
  return work;
}

void end_transfer(Warp& warp, Mbarrier& barrier, int bytes) {
  barrier.bytes_in_flight -= bytes;
  signal(warp, barrier, 0, -bytes);
}

void wait_at_mbarrier(Warp& warp, const Access& barrier, Value parity) {
  const Register addresses = find_mbarriers(warp, barrier);
  warp.require_defined(parity, "a parity");
  const auto is_repeat = [&](int lane) {
    return lane > 0 && has(warp.active, lane - 1) &&
           addresses.lanes[lane] == addresses.lanes[lane - 1] &&
           warp.bits(parity, lane) == warp.bits(parity, lane - 1);
  };
  for_each_lane(warp.active, [&](int lane) {
    if (is_repeat(lane)) return;
    Mbarrier& one = warp.block.mbarriers[addresses.lanes[lane]];
    const bool blocks = ((one.phase ^ warp.integer(parity, lane)) & 1) == 0;
    check_not_early(warp, lane, one, blocks ? one.phase : one.phase - 1);
    if (blocks) warp.wait = {Wait::Mbarrier, addresses.lanes[lane]};
  });
  if (warp.wait.kind != Wait::None) return;
  for_each_lane(warp.active, [&](int lane) {
    Mbarrier& one = warp.block.mbarriers[addresses.lanes[lane]];
    record(one.waits, stamp(warp, Unit::Thread, 1U << lane));
    if (!is_repeat(lane)) warp.known.join(one.completed);
  });
}

Mask test_mbarrier(Warp& warp, const Access& barrier, Value parity) {
  const Register addresses = find_mbarriers(warp, barrier);
  warp.require_defined(parity, "a parity");
  Mask over = 0;
  for_each_lane(warp.active, [&](int lane) {
    Mbarrier& one = warp.block.mbarriers[addresses.lanes[lane]];
    if (((one.phase ^ warp.integer(parity, lane)) & 1) == 0) return;
    over |= 1U << lane;
    warp.known.join(one.completed);
  });
  // A warp that polls never blocks, so what it polls for must land now, to be seen next time.
  for_each_lane(warp.active & ~over, [&](int lane) {
    warp.grid.changes += land_phase(warp.block, addresses.lanes[lane]) ? 1 : 0;
  });
  return over;
}

bool deliver(ThreadBlock& block) {
  for (const auto& warp : block.warps) {
    if (warp->wait.kind == Wait::Mbarrier && land_phase(block, warp->wait.object)) return true;
  }
  return false;
}

std::string describe_mbarrier_wait(const Warp& warp) {
  const Mbarrier& barrier = warp.block.mbarriers[warp.wait.object];
  return format("for phase {} of mbarrier `{}`, which lacks {} of {} arrivals and {} {} bytes",
                barrier.phase, barrier.name, barrier.pending, barrier.expected,
                barrier.bytes < 0 ? "did not expect" : "awaits", std::abs(barrier.bytes));
}

}  // namespace tilewright::sim
