// Where the elements of a shared buffer lie.
#pragma once

#include "expr/node.h"

namespace tilewright {

/// The widest panels that suit the last two dimensions of `view`, if any do.
Panels panels_for(const BufferNode& view, int most_bytes = 128);

/// Whether the last two dimensions of `view` are the matrices that its storage's panels cut up.
bool is_panelled_matrix(const Buffer& view);

/// Of an element from the start of its storage, in elements. TMA and wgmma apply the swizzle
/// themselves, and so are given offsets without it.
Expr shared_offset(const Buffer& view, std::span<const Expr> index, bool swizzled = true);

/// `address` with its offset, as TMA and wgmma take it.
Expr unswizzled(const Expr& address);

}  // namespace tilewright
