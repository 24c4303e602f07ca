// Layout inference: choose for speed, then repair what does not fit. It never refuses.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Completes `layouts`, and gives a layout to each parallel loop that touches a fragment.
/// Afterwards every thread holds each element that its iterations access: where no choice made that
/// so, the fragment passes through shared memory, with a remark. Fragments must be housed,
/// reductions isolated, and the operands of gemms already in `layouts`.
Block infer_layouts(const Block& body, const Context& context, FragmentLayouts& layouts);

}  // namespace tilewright
