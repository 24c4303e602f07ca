// Barriers in shared memory, which count arrivals and bytes in phases.
//
// A wait names only the parity of a phase. So it is sure to mean that phase only if the phase
// before has ended before the wait, and the phase after cannot end until the wait is over. Both are
// checked by the clocks, whatever the schedule.
#pragma once

#include "sim/memory.h"

namespace tilewright::sim {

void init_mbarrier(Warp& warp, const Access& barrier, Value arrivals);
/// Lets TMA see the mbarriers whose initialisation the warp knows of.
void fence_mbarriers(Warp& warp);
/// The shared address that each active lane names, where an mbarrier must have been initialised.
Register find_mbarriers(const Warp& warp, const Access& barrier);

/// Each active lane expects `bytes` more, and then arrives if `arrives`.
void arrive_at_mbarrier(Warp& warp, const Access& barrier, Value bytes, bool arrives);
/// Each active lane has stored `bytes`, which whoever awaits the phase will see.
void count_stored_bytes(Warp& warp, const Access& barrier, int bytes);
/// The current phase needs one arrival more.
void expect_arrival(Warp& warp, Mbarrier& barrier);
/// One arrival on behalf of asynchronous work.
void arrive_for(const Stamp& work, Warp& warp, Mbarrier& barrier);
/// A TMA load starts, which gives its stamp, and later lands.
Stamp start_transfer(Warp& warp, int lane, Mbarrier& barrier, int bytes);
void end_transfer(Warp& warp, Mbarrier& barrier, int bytes);

/// If the wait is not over it sets `Warp::wait`, and is run again later.
void wait_at_mbarrier(Warp& warp, const Access& barrier, Value parity);
/// Gives the lanes whose wait would be over, and that so have waited.
Mask test_mbarrier(Warp& warp, const Access& barrier, Value parity);
/// Lands just enough of the block's pending copies to wake one warp. Returns whether any landed.
bool deliver(ThreadBlock& block);

/// What a waiting warp lacks, in words.
std::string describe_mbarrier_wait(const Warp& warp);

}  // namespace tilewright::sim
