// From the units of an NPU's block to roles of threads.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// How many threads work for a unit. The one unit of a launch without scopes counts as a cube.
struct UnitThreads {
  int cube = 1;
  int vector = 1;
};

/// Gives each unit a copy of its part of the body, with its own fragments, which live as long as
/// the block. One thread of a unit runs its scalar statements, and flags become semaphores. Remarks
/// on buffers that the chip would have no room for.
void separate_units(Launch& kernel, UnitThreads threads, const Context& context);

/// Leaves at most so many blocks, each of which does the work of several in increasing order.
void share_blocks(Launch& kernel, int most);

}  // namespace tilewright
