// Passes that only tidy.
#pragma once

#include "ir/walk.h"

namespace tilewright {

/// Simplifies every expression by what is known where it stands, writes out pure integer bindings
/// at their uses, and drops decided branches and trivial loops. An undecided branch stays, so a
/// weak proof costs speed and never correctness.
Block simplify(const Block& body, const Place& start);

/// Drops bindings, private buffers and stores that nothing reads, and the control flow around them.
Block remove_dead_code(const Block& body);

}  // namespace tilewright
