// The last touches before a kernel is printed or simulated.
#pragma once

#include "ir/program.h"
#include "ir/walk.h"

namespace tilewright {

/// A private array stays in registers only if its indices are constant, so loops that index one
/// are unrolled. The other loops around tensor-core instructions are kept rolled, since each copy
/// of one costs tens of milliseconds to compile.
Block choose_unrolling(const Block& body);

/// Uses unsigned division, and converts integers to narrow floats by way of `f32`,
/// where these are known to agree. Drops the assumptions.
Block use_up_facts(const Block& body, const Place& start);

/// Fills in the tensors and scalars that the kernel takes.
void collect_arguments(Launch& kernel);

}  // namespace tilewright
