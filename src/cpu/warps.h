// The GPU's own instructions, as plain code.
#pragma once

#include "passes/context.h"

namespace tilewright::cpu {

/// A shuffle, a vote or a matrix instruction becomes stores to a shared tile, a `SyncWarp`, and
/// loads. Asynchronous operations finish at once, so whatever would wait for them is dropped, and
/// so are hints.
Block expand_instructions(const Block& body, const Context& context);

}  // namespace tilewright::cpu
