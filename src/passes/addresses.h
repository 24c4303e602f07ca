// From logical indices to offsets and guards.
#pragma once

#include "ir/walk.h"

namespace tilewright {

/// `access` with the offset that follows from its indices, in place of any that it had. A global
/// one has 64 bits unless the tensor is known to be small.
Expr with_offset(const Expr& access);

/// Gives every access its offset.
Block add_offsets(const Block& body);

/// Whether each index of `access` is within its dimension.
Expr in_bounds(const Expr& access);

/// Makes a load out of a global buffer's bounds give zero, and a store or an atomic do nothing.
/// Guards that the facts prove are left out. Vector moves and asynchronous copies bring their own.
/// With `every_scope`, the same goes for an offset that lies outside any other buffer.
Block guard_accesses(const Block& body, const Place& start, bool every_scope = false);

}  // namespace tilewright
