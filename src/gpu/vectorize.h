// Wide accesses and packed conversions.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Lowers each `LoopKind::Vectorized` loop. An access that runs along the loop moves through a few
/// registers in pieces of up to 16 bytes, under its own guard, and the loop itself stays scalar.
/// Accesses must have their offsets, and the body must be simplified.
Block vectorize(const Block& body, const Context& context);

}  // namespace tilewright
