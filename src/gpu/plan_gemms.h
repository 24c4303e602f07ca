// Choosing the instructions of each gemm, and the layouts that follow from them.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Leaves only gemms that the tensor cores take as they stand: the accumulator is a whole fragment,
/// and each operand is a fragment or, for wgmma, a box in panels. Their fragments get layouts in
/// `pinned`. Whatever else a gemm needs becomes parallel loops around it, or in its place.
/// Also gives panels to the shared buffers that gain from them.
Block plan_gemms(const Launch& kernel, const Context& context, FragmentLayouts& pinned);

}  // namespace tilewright
