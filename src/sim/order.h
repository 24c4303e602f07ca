// What happens before what, by vector clocks.
//
// An *agent* does its work in order: a thread, or an asynchronous unit that works for a thread, a
// warp or an mbarrier. Each access is stamped with its agent and a time. A warp's clock says, for
// each agent, up to what time its accesses are known to be over. Barriers pass clocks on, and a
// wait for asynchronous work moves on the time of its unit. Beyond its warp's clock, a thread knows
// only how far it has come itself, and how far its own units have.
#pragma once

#include <map>
#include <memory>

#include "sim/hardware.h"

namespace tilewright::sim {

struct Warp;

enum class Unit : uint8_t {
  // One for each thread. The first two reach memory through the generic proxy.
  Thread,
  Copy,        ///< cp.async
  StoreRead,   ///< A TMA store, as it reads its tile...
  StoreWrite,  ///< ...and as it writes the tensor.
  Gemm,        ///< wgmma: one for each warp.
  TensorLoad,  ///< One for each mbarrier.
};

constexpr bool is_generic(Unit unit) { return unit <= Unit::Copy; }
constexpr bool is_per_thread(Unit unit) { return unit < Unit::Gemm; }

/// Where each unit's agents are in a clock. A unit that the kernel never uses has none.
struct Agents {
  std::array<int, 7> starts{};

  int first(Unit unit) const { return starts[static_cast<size_t>(unit)]; }
  int size(Unit unit) const { return starts[static_cast<size_t>(unit) + 1] - first(unit); }
  int count() const { return starts.back(); }
  /// After them come the generic agents again: up to what time a proxy fence has followed.
  int fenced() const { return count() > first(Unit::StoreRead) ? first(Unit::StoreRead) : 0; }
};

/// Something that some lanes of a warp did, or set going, at one moment.
struct Stamp {
  int32_t time = 0;  ///< 0 for nothing at all.
  Mask lanes = 0;    ///< 1, unless the unit is one for each thread.
  uint32_t block = 0;
  uint32_t site = 0;   ///< The number of the instruction.
  uint16_t owner = 0;  ///< The number of the warp, or of the mbarrier.
  Unit unit = Unit::Thread;
};

struct Clock {
  using Times = std::vector<int32_t>;

  Times times;  ///< Of this block's agents.
  std::map<uint32_t, std::shared_ptr<const Times>> other_blocks;

  void join(const Clock& other);
};

/// Of the warp's current instruction.
Stamp stamp(const Warp& warp, Unit unit, Mask lanes);

/// The lanes of `earlier` whose work is not known to be over: by a clock of the warp's block, and
/// by one of the warp's threads.
Mask unordered(const Stamp& earlier, const Clock& clock, const Warp& warp);
Mask unordered(const Stamp& earlier, const Warp& warp, int lane);
/// Whether the warp knows of a proxy fence after `earlier`, which went through the generic proxy.
bool is_fenced(const Stamp& earlier, const Warp& warp);

/// Adds to `clock` all that these lanes know.
void release(Warp& warp, Mask lanes, Clock& clock);
/// Adds to `clock` that the work stamped so is over.
void release(const Stamp& work, const Warp& warp, Clock& clock);
/// Lets the whole warp know what these lanes do.
void synchronize(Warp& warp, Mask lanes);
void fence_proxy(Warp& warp);

/// The two sides of an atomic that orders memory. These clocks may pass between blocks.
Clock publish(Warp& warp);
void subscribe(Warp& warp, const Clock& channel);
/// Adds what a channel knows to a clock of block `block`.
void subscribe(Clock& clock, uint32_t block, const Clock& channel);

}  // namespace tilewright::sim
