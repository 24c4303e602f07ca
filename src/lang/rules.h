// Small rules about shapes and indices that the parts of the builder share.
#pragma once

#include "ir/stmt.h"

namespace tilewright {

/// Any integer as an `i32` or an `i64`.
Expr as_index(std::string_view what, const Expr& value, const Loc& loc);
/// A constant as an `i32` if it fits.
Expr narrowest(const Expr& value);
/// Checks that the extents are positive constants of a sane product.
std::vector<Expr> tile_shape(const std::vector<Expr>& shape, const Loc& loc);
Expr size_in_bits(const BufferNode& buffer);
size_t checked_dimension(int dimension, const Loc& loc);
void check_rank(const Buffer& buffer, size_t indices, const Loc& loc);
void check_atomic(Intrinsic kind, const Buffer& buffer, const Loc& loc);
void check_named_barrier(const Expr& id, const Expr& threads, const Loc& loc);
/// Checks that `threads` is a map of as many iterations as `extents` make.
void check_thread_map(const ThreadMap& threads, const std::vector<Expr>& extents, const Loc& loc);

}  // namespace tilewright
