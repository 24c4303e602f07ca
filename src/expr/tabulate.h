// Integer expressions evaluated at every point of a small grid: the proof of last resort.
#pragma once

#include "expr/node.h"

namespace tilewright {

/// A variable that takes the values `first`, ..., `first + count - 1`.
struct Axis {
  Expr var;
  int64_t count;
  int64_t first = 0;
};

using Table = std::vector<int64_t>;

/// The value at each point, in row-major order. Nothing if `e` has a float, a load or another
/// variable, or if the grid has more than about a million points.
std::optional<Table> tabulate(const Expr& e, const std::vector<Axis>& grid);

}  // namespace tilewright
