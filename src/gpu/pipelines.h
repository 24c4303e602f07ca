// Running loads ahead. A ring is several copies of some shared buffers, which loads fill in turn
// while the rest of the kernel works on earlier ones. It has two lowerings.
#pragma once

#include "gpu/prefetch.h"

namespace tilewright {

/// Whether the kernel gains from a producer of its own, and can have one.
bool wants_producer(const Block& body, const std::vector<Stream>& streams, const Context& context);

/// Moves the loads of `streams` to threads after the program's own, which replay as much of the
/// control flow as they need. Each ring has a pair of mbarriers for each slot: `full` and `empty`.
/// Sets the kernel's threads and register budgets. `extra_bytes` is the shared memory that later
/// passes are expected to add. Gives the registers that each consumer is expected to have spare.
int64_t specialize_warps(Launch& kernel, const std::vector<Stream>& streams, int64_t extra_bytes,
                         const Context& context);

/// Whether a consumer's statement is part of its wait for a slot, or its release of one.
bool is_await(const Stmt& stmt);
bool is_release(const Stmt& stmt);

/// Rotates each pipelined loop, so that a trip starts the asynchronous copies of a later one. This
/// takes what a producer has left, and remarks on the loads that still do not run ahead.
Block rotate_pipelines(const Block& body, const Context& context);

}  // namespace tilewright
