// Which tiling a product gets, by a model of an H100's time for each.
#pragma once

#include "ops/product/tiling.h"

namespace tilewright::ops {

/// The most rows that a product's kernel quantises by itself.
inline constexpr int kMostQuantisedRows = 8;
/// And the most columns. Such a kernel has a block for each tile, and a grid has only so many.
inline constexpr int64_t kMostQuantisingColumns = int64_t{65535} * 128;

struct Schedule {
  Tiling tiling;
  int64_t clusters;  ///< If they have rounds.
  int64_t lead;
  /// If there are many more, they get further launches. Persistent blocks that run for long drift
  /// apart, until one no longer finds in L2 what its neighbour has loaded.
  int64_t rows_at_once = -1;
};

Schedule choose_schedule(const Product& product, const Sizes& sizes, int processors);
/// For so many experts, each of which has about `sizes.m` rows.
Schedule choose_grouped_schedule(const Product& product, const Sizes& sizes, int64_t experts,
                                 int processors);

/// Numbers of rows, among which every tiling that any number gets is chosen.
std::vector<int64_t> telling_row_counts();

/// For tests, and for measuring the model: this thread's products get this schedule. A number
/// that is negative stands for the usual one.
void force_schedule(const std::optional<Schedule>& schedule);

}  // namespace tilewright::ops
