// Leaving only the scalar operations that C has, or that the prelude defines.
#pragma once

#include "ir/walk.h"
#include "target/cpu.h"

namespace tilewright::cpu {

/// Makes each packed value an unsigned integer, so that lanes can come to mean those of a vector.
Block unpack(const Block& body);

/// A small tile of narrow floats that are only read as `f32` holds those instead.
Block hold_decoded(const Block& body, Cpu cpu);

/// An atomic on a block's own memory becomes a load and a store, and one on a tensor a loop around
/// `CompareSwap`. Accesses must have their guards.
Block expand_atomics(const Block& body);

/// Of the GPU's own instructions only `FastExp2` is worth having. The rest become plain and exact.
Block drop_gpu_forms(const Block& body);

}  // namespace tilewright::cpu
