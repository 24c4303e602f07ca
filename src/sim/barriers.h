// Named barriers. A wait that is not over sets `Warp::wait`, and is run again later.
#pragma once

#include "sim/machine.h"

namespace tilewright::sim {

/// `threads` is 0 for all that are live. `vote` is combined by `or` among those that arrive.
void arrive_at_barrier(Warp& warp, int64_t id, int64_t threads, bool vote, bool waits);
/// Once the barrier has opened, gives the vote.
std::optional<bool> wait_at_barrier(Warp& warp, int64_t id);
/// A warp that ends no longer counts among all the block's.
void leave_barriers(Warp& warp);

/// What a waiting warp lacks, in words.
std::string describe_barrier_wait(const Warp& warp);

}  // namespace tilewright::sim
