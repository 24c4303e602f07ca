// The order in which blocks' work is done, which programs leave open.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Visits a grid whose rows and columns each share a tile in bands, so that the blocks running
/// together reuse the L2 cache. With `may_persist`, and unless the work of a block depends on data,
/// launches only as many blocks as fit at once and loops over the grid in each: then the loads of
/// one tile overlap the end of the one before.
void order_tiles(Launch& kernel, bool may_persist, const Context& context);

}  // namespace tilewright
