// Reductions on a CPU, where they are plain loops.
#pragma once

#include "passes/context.h"

namespace tilewright::cpu {

/// A reducer that only parallel loops update needs one set of partial results, not one for each
/// thread.
Block merge_reducers(const Block& body, const Context& context);

/// Replaces each `Reduce` of a tile by a loop over its results.
Block expand_reductions(const Block& body);

}  // namespace tilewright::cpu
