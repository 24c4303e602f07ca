// Formatting, and checks of the compiler's own invariants.
#pragma once

#include <fmt/core.h>

#include "tilewright/error.h"

namespace tilewright {

using fmt::format;

/// Throws an `Error` that blames Tilewright, not the user's program.
[[noreturn]] void internal_error(std::string_view what, const Loc& loc = {});

}  // namespace tilewright

/// States an invariant. A failure is our bug; a user's mistake is a `CompileError`.
#define TILE_CHECK(condition) ((condition) ? void(0) : ::tilewright::internal_error(#condition))
