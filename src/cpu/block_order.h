// Programs for an NPU let a block overwrite what earlier ones read, which small grids survive
// there.
#pragma once

#include "passes/context.h"

namespace tilewright::cpu {

/// Runs the blocks of a launch without scopes in increasing order, if one may store to a part of a
/// tensor that another reads.
void keep_block_order(Launch& kernel, const Context& context);

}  // namespace tilewright::cpu
