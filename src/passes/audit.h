// Faults of a program that lowering would hide from the simulator: iterations of a parallel loop
// that depend on each other, and indices that turn into registers' numbers or matrix descriptors.
// The statements made here change nothing, and are left out wherever the indices show no fault.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Whether two iterations might touch one element, and one of them write it.
bool iterations_may_meet(const Parallel& loop);

/// A body for the loop that makes a `ClaimElement` for each access by which iterations might meet,
/// and checks the indices of fragments. An access is left out if its index or its condition needs
/// something that the loop itself writes.
Block audit_loop(const Parallel& loop, int number, const Facts& facts);

/// Checks the regions of gemms, and the indices of fragments outside parallel loops.
Block audit_indices(const Block& body, const Place& start);

/// For every target: of an element that several iterations are certain to update, as in
/// `total[i] += x[i, j]`.
void remark_on_plain_races(const Parallel& loop, const Context& context);

}  // namespace tilewright
