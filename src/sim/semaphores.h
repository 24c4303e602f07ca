// Counts in shared memory, which stand for the flags of an NPU. Each count passes on only what its
// own giver knew, so a unit that runs ahead hides no race.
#pragma once

#include "sim/memory.h"

namespace tilewright::sim {

// One lane does these.

void post(Warp& warp, const Access& semaphore);
/// If there is no count it sets `Warp::wait`, and is run again later.
bool take(Warp& warp, const Access& semaphore);

}  // namespace tilewright::sim
