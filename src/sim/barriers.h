// Named barriers and mbarriers. A wait that is not over sets `Warp::wait`, and is run again later.
#pragma once

#include "sim/memory.h"

namespace tilewright::sim {

/// `threads` is 0 for all that are live. `vote` is combined by `or` among those that arrive.
void arrive_at_barrier(Warp& warp, int64_t id, int64_t threads, bool vote);
/// Once the barrier has opened, gives the vote.
std::optional<bool> wait_at_barrier(Warp& warp, int64_t id);
/// A warp that ends no longer counts among all the block's.
void leave_barriers(ThreadBlock& block);

void init_mbarrier(Warp& warp, const Access& barrier, Value arrivals);
/// The shared address that each active lane names, where an mbarrier must have been initialised.
Register find_mbarriers(const Warp& warp, const Access& barrier);
/// Adds to the bytes that the phase awaits, takes off the arrivals, and ends it if nothing is left.
void signal(Mbarrier& barrier, int64_t arrivals, int64_t bytes);
void wait_at_mbarrier(Warp& warp, const Access& barrier, Value parity);

/// Lands just enough of the block's pending copies to wake one warp. Returns whether any landed.
bool deliver(ThreadBlock& block);

/// What the warp waits for, in words.
std::string describe_wait(const Warp& warp);

}  // namespace tilewright::sim
