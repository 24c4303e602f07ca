// Decides which warp runs next, and notices when none can.
#pragma once

#include "sim/machine.h"
#include "support/function_ref.h"

namespace tilewright::sim {

/// Few, so that a persistent kernel's blocks take several tiles each even in a small test.
inline constexpr int kResidentBlocks = 3;
/// A block may spin on what a later one writes. An H100 runs at least this many at once.
inline constexpr int kMostResidentBlocks = 132;

/// Runs every block to its end, or throws a `CheckError`. It calls `poll` many times a second.
void run_grid(Grid& grid, FunctionRef<void()> poll);

/// Runs the first block, for a second or so at most, and says in the survey if it did not end.
void survey_grid(Grid& grid);

/// Counts a trip of a `While`, and now and then makes the warp let others run.
void count_trip(Warp& warp);

}  // namespace tilewright::sim
