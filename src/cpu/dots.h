// Dot products of bytes, fitted to the instructions that a processor has.
#pragma once

#include "ir/walk.h"
#include "target/cpu.h"

namespace tilewright::cpu {

/// Rewrites each `DotU8I8` of vectors in the instructions of `cpu`. Products are summed in 16 bits
/// for as long as the bits that the unsigned bytes may have keep that exact.
Block split_dots(const Block& body, Cpu cpu);

}  // namespace tilewright::cpu
