#include "sim/order.h"

#include "sim/machine.h"

namespace tilewright::sim {
namespace {

using Times = Clock::Times;

void raise(int32_t* times, const int32_t* others, size_t count) {
  for (size_t i = 0; i < count; ++i) times[i] = std::max(times[i], others[i]);
}

void raise(Times& times, const Times& others) {
  if (times.size() < others.size()) times.resize(others.size());
  raise(times.data(), others.data(), others.size());
}

void raise(std::shared_ptr<const Times>& times, const std::shared_ptr<const Times>& others) {
  if (!times || times == others) {
    times = others;
    return;
  }
  Times both = *times;
  raise(both, *others);
  if (both != *times) times = both == *others ? others : std::make_shared<Times>(std::move(both));
}

/// Of lane 0.
int agent(const Agents& agents, Unit unit, int owner) {
  return agents.first(unit) + owner * (is_per_thread(unit) ? kLanes : 1);
}

/// Null if the clock knows nothing of the stamp's block.
const int32_t* times_for(const Stamp& stamp, const Clock& clock, const Warp& warp) {
  const Times* times = &clock.times;
  if (stamp.block != warp.block.number) {
    const auto found = clock.other_blocks.find(stamp.block);
    if (found == clock.other_blocks.end()) return nullptr;
    times = found->second.get();
  }
  return times->empty() ? nullptr
                        : times->data() + agent(warp.code.agents, stamp.unit, stamp.owner);
}

Mask later_than(const Stamp& stamp, const int32_t* times) {
  if (times == nullptr) return stamp.lanes;
  Mask later = 0;
  for_each_lane(stamp.lanes, [&](int lane) { later |= times[lane] < stamp.time ? 1U << lane : 0; });
  return later;
}

/// Up to what time the thread itself knows the unit's work for it to be over.
int32_t progress(const Warp& warp, Unit unit, int lane) {
  return unit == Unit::Thread ? warp.time : warp.groups(unit, lane).awaited();
}

void write_progress(const Warp& warp, Mask lanes, Unit last, int32_t* times) {
  const Agents& agents = warp.code.agents;
  for (const Unit unit : {Unit::Thread, Unit::Copy, Unit::StoreRead, Unit::StoreWrite}) {
    if (unit > last || agents.size(unit) == 0) continue;
    int32_t* own = times + agent(agents, unit, warp.index);
    for_each_lane(lanes,
                  [&](int lane) { own[lane] = std::max(own[lane], progress(warp, unit, lane)); });
  }
}

}  // namespace

void Clock::join(const Clock& other) {
  raise(times, other.times);
  for (const auto& [block, theirs] : other.other_blocks) raise(other_blocks[block], theirs);
}

Stamp stamp(const Warp& warp, Unit unit, Mask lanes) {
  return {warp.time,   is_per_thread(unit) ? lanes : 1,   warp.block.number,
          warp.site(), static_cast<uint16_t>(warp.index), unit};
}

Mask unordered(const Stamp& earlier, const Clock& clock, const Warp& warp) {
  return later_than(earlier, times_for(earlier, clock, warp));
}

Mask unordered(const Stamp& earlier, const Warp& warp, int lane) {
  Stamp others = earlier;
  if (earlier.owner == warp.index && earlier.block == warp.block.number &&
      is_per_thread(earlier.unit) && earlier.time <= progress(warp, earlier.unit, lane)) {
    others.lanes &= ~(1U << lane);
  }
  return others.lanes == 0 ? 0 : unordered(others, warp.known, warp);
}

bool is_fenced(const Stamp& earlier, const Warp& warp) {
  const int32_t* times = times_for(earlier, warp.known, warp);
  return times != nullptr && later_than(earlier, times + warp.code.agents.count()) == 0;
}

void release(Warp& warp, Mask lanes, Clock& clock) {
  clock.join(warp.known);
  write_progress(warp, lanes, Unit::StoreWrite, clock.times.data());
  ++warp.time;
}

void release(const Stamp& work, const Warp& warp, Clock& clock) {
  clock.times.resize(warp.known.times.size());
  int32_t* times = &clock.times[agent(warp.code.agents, work.unit, work.owner)];
  for_each_lane(work.lanes, [&](int lane) { times[lane] = std::max(times[lane], work.time); });
}

void synchronize(Warp& warp, Mask lanes) {
  write_progress(warp, lanes, Unit::StoreWrite, warp.known.times.data());
  ++warp.time;
}

void fence_proxy(Warp& warp) {
  const Agents& agents = warp.code.agents;
  if (agents.fenced() == 0) return;
  int32_t* fenced = warp.known.times.data() + agents.count();
  raise(fenced, warp.known.times.data(), agents.fenced());
  write_progress(warp, warp.active, Unit::Copy, fenced);
  for (auto& [block, known] : warp.known.other_blocks) {
    Times times = *known;
    if (times.empty()) continue;
    raise(times.data() + agents.count(), times.data(), agents.fenced());
    known = std::make_shared<Times>(std::move(times));
  }
  ++warp.time;
}

Clock publish(Warp& warp) {
  Clock all;
  release(warp, warp.active, all);
  all.other_blocks[warp.block.number] = std::make_shared<Times>(std::exchange(all.times, {}));
  return all;
}

void subscribe(Warp& warp, const Clock& channel) {
  subscribe(warp.known, warp.block.number, channel);
}

void subscribe(Clock& clock, uint32_t block, const Clock& channel) {
  for (const auto& [other, times] : channel.other_blocks)
    other == block ? raise(clock.times, *times) : raise(clock.other_blocks[other], times);
}

}  // namespace tilewright::sim
