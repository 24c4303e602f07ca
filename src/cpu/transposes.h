// A copy that exchanges rows and columns would gather or scatter each of its vectors.
#pragma once

#include "ir/walk.h"
#include "target/cpu.h"

namespace tilewright::cpu {

/// Where such a copy of 32-bit elements divides into squares that lie within their buffers, each
/// becomes a `Transpose`. Threads must have been split, and accesses have no offsets yet.
Block find_transposes(const Block& body, Cpu cpu);

}  // namespace tilewright::cpu
