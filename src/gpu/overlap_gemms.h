// Keeping the tensor cores busy through the arithmetic between two chained gemms.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Where a loop ends with a gemm that takes its A from what the trip computed, defers that gemm
/// until the next trip has issued its own, so that it runs beside that trip's arithmetic:
///
///     S = Q K                          S = Q K;  O += P V;  wait for S
///     P = f(S)           becomes       the part of f that leaves P and O alone
///     O += P V                         wait for O;  the rest of f
///
/// with the first trip and the last gemm outside the loop. All three tiles are then live at once,
/// so the consumers must have the registers. Runs after `specialize_warps` and `infer_layouts`.
Block overlap_gemms(const Block& body, const Context& context);

}  // namespace tilewright
