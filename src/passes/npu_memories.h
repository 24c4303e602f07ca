// Whether a unit's buffers would fit an Ascend A2 or A3.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Buffers are added up as if none reused another's bytes.
void remark_on_npu_memories(const Block& unit, const Context& context);

}  // namespace tilewright
