#pragma once

#include "passes/context.h"

namespace tilewright {

/// A shared `f32` tile that only ever receives 16-bit floats keeps them as they are, and each load
/// widens its own. That halves its memory, and lets copies fill it without passing through
/// registers. The body must be simplified.
Block narrow_tiles(const Block& body, const Context& context);

}  // namespace tilewright
