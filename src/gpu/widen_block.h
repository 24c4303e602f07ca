// More threads than the program asked for, where it cannot tell.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Doubles the threads while the accumulators of the gemms would not fit their registers, if all
/// that the kernel does is collective or the same in every thread.
void widen_block(Launch& kernel, const Context& context);

}  // namespace tilewright
