// Placing the shared buffers of a lowered kernel.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Fills in `kernel.shared` and `kernel.shared_bytes`. Buffers that are never live together share
/// bytes when that lets the kernel fit, or lets more blocks run at once. Barriers come afterwards,
/// so that they see the reuse.
void allocate_shared(Launch& kernel, const Context& context);

/// Lists the buffers of a kernel that does not fit.
[[noreturn]] void report_too_much_shared(const Launch& kernel, const Context& context);

}  // namespace tilewright
