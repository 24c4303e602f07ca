#pragma once

#include "ir/walk.h"

namespace tilewright::cpu {

/// Computes before a loop what is the same in all its trips. C compilers leave that where it stands
/// under a condition. Offsets are summed in 64 bits, so that they can step a pointer along.
Block hoist_invariants(const Block& body);

}  // namespace tilewright::cpu
