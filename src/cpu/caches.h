// Keeping memory busy while one thread computes. A GPU has other warps for that.
#pragma once

#include "ir/walk.h"
#include "target/cpu.h"

namespace tilewright::cpu {

constexpr int64_t kLineBytes = 64;
constexpr int64_t kSecondCacheBytes = int64_t{1} << 20;

/// Into the second cache. The `manner` is the call's text: `near` is into the first, and `run` is
/// for a caller that goes on through memory, and may fetch a later line. The offset need not be
/// within bounds.
Stmt prefetch(const Buffer& buffer, const Expr& offset, const Loc& loc, const char* manner = "");

/// The program's own prefetches are for a GPU's lines, which are twice as long. Accesses must be
/// flat.
Block adapt_prefetches(const Block& body);

/// Where a serial loop loads tiles and then multiplies, the micro-kernels of one trip share out the
/// prefetches for the next. Each such `Multiply` becomes the last statement of a `Parallel`, whose
/// others are to run before every micro-kernel. Accesses must be flat.
Block prefetch_tiles(const Block& body, Cpu cpu);

/// Vectors that are stored to a tensor too large for the caches go past them, if the kernel does
/// not read it. In a kernel without gemms, those that are loaded are prefetched a page ahead, or
/// by a whole row while the last one's results are stored.
Block stream_tensors(const Block& body, Cpu cpu);

}  // namespace tilewright::cpu
