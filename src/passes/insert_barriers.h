// The barriers that programs leave out.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Puts a barrier wherever one thread may touch what another has touched since the last one and
/// either writes, and a proxy fence before TMA or wgmma reads what threads stored. Global memory is
/// ordered only between collective operations. The kernel must be lowered, with its shared memory
/// placed.
Block insert_barriers(const Launch& kernel, const Context& context);

}  // namespace tilewright
