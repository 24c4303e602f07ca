#include "sim/scheduler.h"

#include <algorithm>

#include "sim/barriers.h"
#include "sim/clusters.h"
#include "sim/mbarriers.h"
#include "support/check.h"

namespace tilewright::sim {
namespace {

constexpr uint64_t kTripsPerTurn = 256;
constexpr int64_t kStepsPerPoll = 200'000;
constexpr int64_t kMostSurveyedSteps = 20'000'000;
/// After so many rounds without a change to memory, a random schedule stops cutting turns short,
/// since only whole turns show that every warp spins.
constexpr int kMostIdleRounds = 256;

/// What came of a turn. A block has done the most that any of its warps has.
enum class Outcome : uint8_t { Stuck, Spun, Looped, Advanced };

void retire(Warp& warp) {
  for_each_lane(kAllLanes, [&](int lane) {
    if (!warp.store_reads[lane].all_awaited()) {
      warp.report(Check::Async, lane,
                  "a thread ends while its TMA store may still be reading shared memory");
    }
    warp.store_reads[lane].finish(warp.store_reads[lane].issued());
    warp.store_writes[lane].finish(warp.store_writes[lane].issued());
  });
  warp.ended = true;
  leave_barriers(warp);
}

/// Runs the warp until it ends or has to wait, or for so many instructions.
Outcome take_turn(Warp& warp, uint64_t most) {
  const Code& code = warp.code;
  warp.wait = {};
  try {
    for (uint64_t done = 0; warp.next < code.instructions.size(); ++done) {
      if (done == most) return Outcome::Advanced;
      warp.current = &code.instructions[warp.next++];
      if (++warp.grid.steps > warp.grid.last_step) throw CheckError(*warp.grid.postponed);
      warp.current->run(warp);
      if (warp.active == 0) warp.next = code.labels[warp.current->rejoin];
      if (warp.wait.kind == Wait::None) continue;
      if (warp.wait.kind == Wait::Loop) return Outcome::Looped;
      if (warp.wait.kind == Wait::Spin) return Outcome::Spun;
      --warp.next;
      return done > 0 ? Outcome::Advanced : Outcome::Stuck;
    }
    retire(warp);
  } catch (const Fault& fault) {
    warp.fail(fault.check, first_lane(warp.active) % kLanes, fault.what());
  }
  return Outcome::Advanced;
}

std::string describe_state(const Warp& warp) {
  switch (warp.wait.kind) {
    case Wait::Barrier: return describe_barrier_wait(warp);
    case Wait::Mbarrier: return describe_mbarrier_wait(warp);
    case Wait::Semaphore: return warp.lacks;
    case Wait::Cluster: return "at the cluster's barrier";
    case Wait::Registers:
      return format("to grow from {} registers to {}, but only {} have been given up",
                    warp.register_budget, warp.wait.object, warp.block.spare_registers);
    default: return "in a loop that changes nothing";
  }
}

/// Some waits show by themselves what is wrong.
Check diagnose(const Warp& warp) {
  if (warp.wait.kind == Wait::Registers) return Check::Registers;
  const bool has_all_arrivals =
      warp.wait.kind == Wait::Mbarrier && warp.block.mbarriers[warp.wait.object].pending == 0;
  return has_all_arrivals ? Check::Bytes : Check::Deadlock;
}

/// A unit's first warp waits for its flags, and the others only for that warp.
[[noreturn]] void report_stuck_units(const ThreadBlock& block, const Warp& culprit) {
  CheckError error =
      make_finding(Check::Deadlock, culprit.current->loc,
                   format("no unit of {} in `{}` can go on", block.str(), culprit.code.name));
  for (const auto& [name, threads] : culprit.code.units) {
    const Warp& first = *block.warps[threads.begin / kLanes];
    error =
        first.wait.kind == Wait::Semaphore
            ? std::move(error).note(first.current->loc, format("{} waits {}", name, first.lacks))
            : std::move(error).note(Loc::unknown(), format("{} has ended", name));
  }
  throw CheckError(error);
}

[[noreturn]] void report_deadlock(ThreadBlock& block) {
  struct Alike {
    Loc loc;
    std::string what;  ///< Empty if they have ended.
    int first, last;
  };
  std::vector<Alike> all;
  const Warp* culprit = nullptr;
  std::ranges::sort(block.warps, {}, [](const auto& warp) { return warp->index; });
  for (const auto& warp : block.warps) {
    if (warp->wait.kind == Wait::Semaphore) report_stuck_units(block, *warp);
    const Alike one{warp->ended ? Loc::unknown() : warp->current->loc,
                    warp->ended ? "" : describe_state(*warp), warp->index, warp->index};
    const bool joins =
        !all.empty() && all.back().what == one.what && all.back().loc.line == one.loc.line;
    joins ? void(++all.back().last) : all.push_back(one);
    const bool explains_more = culprit == nullptr || (diagnose(*culprit) == Check::Deadlock &&
                                                      diagnose(*warp) != Check::Deadlock);
    if (!warp->ended && explains_more) culprit = warp.get();
  }
  CheckError error =
      make_finding(diagnose(*culprit), culprit->current->loc,
                   format("no warp of {} in `{}` can go on", block.str(), culprit->code.name));
  for (const auto& [loc, what, first, last] : all) {
    const bool is_one = first == last;
    const std::string who =
        is_one ? format("warp {}", first) : format("warps {} to {}", first, last);
    error = std::move(error).note(
        loc, what.empty() ? format("{} {} ended", who, is_one ? "has" : "have")
                          : format("{} {} {}", who, is_one ? "waits" : "wait", what));
  }
  throw CheckError(error);
}

/// A block that only waits at the cluster's barrier is not where the fault is.
[[noreturn]] void report_deadlock(const Cluster& cluster) {
  const auto blame = [](const std::unique_ptr<ThreadBlock>& block) {
    const auto is_stuck = [](const auto& w) { return !w->ended && w->wait.kind != Wait::Cluster; };
    return std::pair(std::ranges::any_of(block->warps, is_stuck), block->live_warps > 0);
  };
  report_deadlock(**std::ranges::max_element(cluster.blocks, {}, blame));
}

bool deliver(const Cluster& cluster) {
  return std::ranges::any_of(cluster.blocks, [](const auto& block) { return deliver(*block); });
}

/// Puts the warps in another order, and finishes some asynchronous work before it is needed.
void stir(ThreadBlock& block) {
  auto& random = block.grid.random;
  // Not `std::shuffle`, whose order differs between libraries.
  for (size_t i = block.warps.size(); i > 1; --i)
    std::swap(block.warps[i - 1], block.warps[random() % i]);

  Warp& warp = *block.warps.front();
  const auto hurry = [](Groups& groups) { groups.finish(groups.issued()); };
  if (random() % 4 == 0) hurry(warp.gemms);
  if (random() % 4 == 0) std::ranges::for_each(warp.copies, hurry);
  if (random() % 4 == 0) {
    std::ranges::for_each(warp.store_reads, hurry);
    std::ranges::for_each(warp.store_writes, hurry);
  }
  auto& deliveries = block.deliveries;
  for (uint64_t count = random() % (2 * deliveries.size() + 1) / 4; count > 0; --count) {
    const auto one = deliveries.begin() + static_cast<ptrdiff_t>(random() % deliveries.size());
    one->land();
    deliveries.erase(one);
  }
}

void check_nothing_in_flight(const ThreadBlock& block) {
  Policy& policy = block.grid.policy;
  for (const Delivery& delivery : block.deliveries) {
    const Instruction* load = delivery.tensor_load;
    if (load == nullptr || !policy.wants(Check::Async, load->loc)) continue;
    policy.report(Check::Async, make_finding(Check::Async, load->loc,
                                             format("{} of `{}` ends with this TMA load in flight",
                                                    block.str(), block.grid.code->name)));
  }
}

Outcome take_turn(ThreadBlock& block, bool at_random, bool& loops) {
  auto& random = block.grid.random;
  Outcome outcome = Outcome::Stuck;
  if (at_random) stir(block);
  for (const auto& warp : block.warps) {
    if (warp->ended) continue;
    const uint64_t longest = at_random ? uint64_t{1} << random() % 12 : 0;
    const Outcome own = take_turn(*warp, at_random ? 1 + random() % longest : UINT64_MAX);
    loops |= own == Outcome::Spun || own == Outcome::Looped;
    outcome = std::max(outcome, own);
  }
  if (block.live_warps == 0) {
    check_nothing_in_flight(block);
    check_no_visitors(block);
    block.grid.has_ended[block.number] = true;
  }
  return outcome;
}

/// Unless the schedule is random, copies land only when no warp can do anything else.
Outcome take_turn(const Cluster& cluster, bool at_random, bool& loops) {
  Outcome outcome = Outcome::Stuck;
  for (const auto& block : cluster.blocks) {
    if (block->live_warps > 0) outcome = std::max(outcome, take_turn(*block, at_random, loops));
  }
  if (outcome != Outcome::Advanced && deliver(cluster)) return Outcome::Advanced;
  if (outcome == Outcome::Stuck) report_deadlock(cluster);
  return outcome;
}

void run_blocks(Grid& grid, FunctionRef<void()> poll) {
  const int64_t total = grid.extents[0] * grid.extents[1] * grid.extents[2];
  const int size = grid.code->cluster_size();
  size_t capacity = grid.code->cooperative ? kMostResidentBlocks : kResidentBlocks;
  std::vector<std::unique_ptr<Cluster>> resident;
  int idle_rounds = 0;
  for (int64_t started = 0, polled = 0; started < total || !resident.empty();) {
    if (grid.steps - polled > kStepsPerPoll) {
      polled = grid.steps;
      poll();
    }
    for (; started < total && resident.size() * size < capacity; started += size) {
      resident.push_back(std::make_unique<Cluster>(grid, started));
      grid.has_ended.resize(started + size);
    }
    const bool at_random = grid.schedule != 0 && idle_rounds < kMostIdleRounds;
    if (at_random) std::swap(resident.front(), resident[grid.random() % resident.size()]);

    const uint64_t changes = grid.changes;
    Outcome outcome = Outcome::Stuck;
    bool loops = false;
    for (const auto& cluster : resident)
      outcome = std::max(outcome, take_turn(*cluster, at_random, loops));
    idle_rounds = grid.changes == changes ? std::min(idle_rounds + 1, kMostIdleRounds) : 0;
    std::erase_if(resident, [](const auto& cluster) { return cluster->live_warps() == 0; });

    if (loops && started < total && capacity < kMostResidentBlocks) {
      ++capacity;
    } else if (outcome == Outcome::Spun) {
      report_deadlock(*resident.front());
    }
  }
}

}  // namespace

void run_grid(Grid& grid, FunctionRef<void()> poll) {
  try {
    run_blocks(grid, poll);
  } catch (const CheckError& finding) {
    const std::string_view kind = finding.kind();
    if (!grid.postponed || kind == "race" || kind == "async") throw;
  }
  if (grid.postponed) throw CheckError(*grid.postponed);
}

void survey_grid(Grid& grid) {
  constexpr int kSteps = 4096;
  Survey::Launch& survey = *grid.survey;
  survey.blocks = grid.extents[0] * grid.extents[1] * grid.extents[2];
  const Cluster cluster(grid, 0);
  try {
    while (cluster.live_warps() > 0 && grid.steps < kMostSurveyedSteps) {
      Outcome outcome = Outcome::Stuck;
      for (const auto& block : cluster.blocks) {
        for (const auto& warp : block->warps) {
          if (!warp->ended) outcome = std::max(outcome, take_turn(*warp, kSteps));
        }
      }
      if (outcome != Outcome::Advanced && !deliver(cluster) && outcome <= Outcome::Spun)
        report_deadlock(cluster);
    }
    if (cluster.live_warps() > 0) survey.cut_short = "the block runs for long";
  } catch (const CheckError& finding) {
    const std::string_view text = finding.what();
    survey.cut_short = text.substr(0, text.find('\n'));
  }
}

void count_trip(Warp& warp) {
  if (++warp.trips % kTripsPerTurn != 0) return;
  const Warp::Snapshot now{warp.next, warp.active, warp.grid.changes, warp.registers};
  warp.wait = {now == warp.last_pause ? Wait::Spin : Wait::Loop};
  warp.last_pause = now;
}

}  // namespace tilewright::sim
