// Kernels that bring their own roles, barriers and asynchronous operations.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Whether foreign code can see how the blocks are ordered, or how many threads they have.
bool sees_geometry(const Launch& kernel, std::string_view foreign_source);

/// Whether the kernel could tell if it had a producer that it did not ask for.
bool is_scheduled_by_hand(const Launch& kernel);

/// Whether the kernel counts groups of cp.async, so that a pipeline must not add its own.
bool counts_copy_groups(const Block& body);

/// Drops the instructions that order what this GPU does at once anyway, and the register budgets
/// that cannot hold. Refuses the instructions that it lacks. Roles must have been found.
void fit_instructions(Launch& kernel, const Context& context);

}  // namespace tilewright
