#include "sim/scheduler.h"

#include <algorithm>

#include "sim/barriers.h"
#include "support/check.h"

namespace tilewright::sim {
namespace {

constexpr uint64_t kTripsPerTurn = 256;
/// A block may spin on what a later one writes. An H100 runs at least this many at once.
constexpr size_t kMostResidentBlocks = 132;

/// What came of a turn. A block has done the most that any of its warps has.
enum class Outcome : uint8_t { Stuck, Spun, Looped, Advanced };

void retire(Warp& warp) {
  for_each_lane(kAllLanes, [&](int lane) {
    if (!warp.store_reads[lane].idle()) {
      warp.fail(lane, "a thread ends while its TMA store may still be reading shared memory");
    }
    warp.store_writes[lane].finish(warp.store_writes[lane].issued());
  });
  warp.ended = true;
  leave_barriers(warp.block);
}

/// Runs the warp until it ends or has to wait.
Outcome take_turn(Warp& warp) {
  const Code& code = *warp.grid.code;
  warp.wait = {};
  try {
    for (bool advanced = false; warp.next < code.instructions.size(); advanced = true) {
      warp.current = &code.instructions[warp.next++];
      warp.current->run(warp);
      if (warp.active == 0) warp.next = code.labels[warp.current->rejoin];
      if (warp.wait.kind == Wait::None) continue;
      if (warp.wait.kind == Wait::Loop) return Outcome::Looped;
      if (warp.wait.kind == Wait::Spin) return Outcome::Spun;
      --warp.next;
      return advanced ? Outcome::Advanced : Outcome::Stuck;
    }
    retire(warp);
  } catch (const Fault& fault) {
    warp.fail(first_lane(warp.active) % kLanes, fault.what());
  }
  return Outcome::Advanced;
}

[[noreturn]] void report_deadlock(ThreadBlock& block) {
  struct Waiters {
    Loc loc;
    std::string what;
    int first, last;
  };
  std::vector<Waiters> all;
  std::ranges::sort(block.warps, {}, [](const auto& warp) { return warp->index; });
  for (const auto& warp : block.warps) {
    if (warp->ended) continue;
    const Waiters one{warp->current->loc, describe_wait(*warp), warp->index, warp->index};
    const bool joins = !all.empty() && all.back().last + 1 == one.first &&
                       all.back().what == one.what && all.back().loc.line == one.loc.line;
    joins ? void(++all.back().last) : all.push_back(one);
  }
  CheckError error(all.at(0).loc, format("deadlock: no warp of {} in `{}` can go on", block.str(),
                                         block.grid.code->name));
  for (const auto& [loc, what, first, last] : all) {
    error = std::move(error).note(loc, first == last
                                           ? format("warp {} waits {}", first, what)
                                           : format("warps {} to {} wait {}", first, last, what));
  }
  throw CheckError(error);
}

/// Copies land only when no warp can do anything else.
Outcome take_turn(ThreadBlock& block, bool& loops) {
  Outcome outcome = Outcome::Stuck;
  for (const auto& warp : block.warps) {
    if (warp->ended) continue;
    const Outcome own = take_turn(*warp);
    loops |= own == Outcome::Spun || own == Outcome::Looped;
    outcome = std::max(outcome, own);
  }
  if (outcome != Outcome::Advanced && deliver(block)) return Outcome::Advanced;
  if (outcome == Outcome::Stuck) report_deadlock(block);
  if (block.live_warps > 0) return outcome;

  for (const Delivery& delivery : block.deliveries) {
    if (delivery.tensor_load == nullptr) continue;
    throw CheckError(
        delivery.tensor_load->loc,
        format("{} of `{}` ends with this TMA load in flight", block.str(), block.grid.code->name));
  }
  return outcome;
}

}  // namespace

void run_grid(Grid& grid) {
  const int64_t total = grid.extents[0] * grid.extents[1] * grid.extents[2];
  size_t capacity = grid.code->cooperative ? kMostResidentBlocks : kResidentBlocks;
  std::vector<std::unique_ptr<ThreadBlock>> resident;
  for (int64_t started = 0; started < total || !resident.empty();) {
    while (started < total && resident.size() < capacity) {
      resident.push_back(std::make_unique<ThreadBlock>(grid, started++));
    }
    Outcome outcome = Outcome::Stuck;
    bool loops = false;
    for (const auto& block : resident) outcome = std::max(outcome, take_turn(*block, loops));
    std::erase_if(resident, [](const auto& block) { return block->live_warps == 0; });

    if (loops && started < total && capacity < kMostResidentBlocks) {
      ++capacity;
    } else if (outcome == Outcome::Spun) {
      report_deadlock(*resident.front());
    }
  }
}

void count_trip(Warp& warp) {
  if (++warp.trips % kTripsPerTurn != 0) return;
  const Warp::Snapshot now{warp.next, warp.active, warp.grid.changes, warp.registers};
  warp.wait = {now == warp.last_pause ? Wait::Spin : Wait::Loop};
  warp.last_pause = now;
}

}  // namespace tilewright::sim
