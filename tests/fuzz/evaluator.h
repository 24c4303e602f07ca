// The meaning of a tile program, with no layouts and no lowering.
#pragma once

#include "ir/program.h"
#include "number.h"

namespace tilewright::fuzz {

/// Blocks run one after another. In a block, all threads finish a statement before any starts the
/// next; a collective operation runs once, element by element; a fragment is an ordinary array.
/// The units of an NPU take turns likewise, each with fragments of its own, and never wait.
///
/// `tensors` has the first byte of each parameter (anything for a scalar), and `sizes` the values
/// of the scalars and the dynamic sizes. Throws `Unspecified` if a sum depends on its order.
void evaluate(const Program& program, const std::vector<uint8_t*>& tensors,
              const std::vector<Binding>& sizes);

}  // namespace tilewright::fuzz
