// How large a program may be. Each limit is far above what real programs need; below them the
// passes take about linear time, and their recursion fits the stack of a thread.
#pragma once

#include "ir/stmt.h"

namespace tilewright {

inline constexpr int kMostStatements = 20'000;
inline constexpr int kDeepestNesting = 200;
inline constexpr int kLargestExpression = 8192;
inline constexpr int kDeepestExpression = 512;
inline constexpr int64_t kLargestTile = int64_t{1} << 22;
inline constexpr int64_t kMostIterations = int64_t{1} << 30;
/// CUDA's limit on the local memory of a thread.
inline constexpr int64_t kMostBytesPerThread = 512 << 10;

void check_size(const Expr& e, const Loc& loc);
/// Only the constant extents count.
void check_iterations(const Parallel& loop, const Loc& loc);
/// Of a local buffer, or of a fragment that `threads` share.
void check_share_of_thread(const Buffer& buffer, int threads);

}  // namespace tilewright
