// Where a GPU keeps the buffers of a launch for an NPU, which may be of any size.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Some accumulators stay fragments. Of the others, `room` bytes go to shared memory, and the rest
/// to new `workspaces`. The units must have been separated.
Launch house_block_buffers(Launch kernel, int64_t room, std::vector<Workspace>& workspaces,
                           const Context& context);

}  // namespace tilewright
