// Finding the largest scores of each row.
#pragma once

#include "ops/selection/bounds.h"
#include "target/gpu.h"

namespace tilewright::ops {

/// A block takes one *segment* of a row, and writes the positions of its `k` best. The parameters
/// are the flat scores, their stride and columns, the bounds, the candidates, the length of a
/// segment, the numbers of rows and segments, `k`, and the result, which is rows x segments x `k`.
struct TopKRecipe {
  /// The scores that a thread holds. A longer segment is read again for each pass.
  static constexpr int kHeld = 32;
  static constexpr int64_t kSegment =
      int64_t{kMaxThreads} * kHeld;  ///< The most that a block holds.

  Type score;
  Bounds::Types bounds;
  int threads;
  /// Whether it chooses only among the positions that an earlier launch has listed for each row.
  bool has_candidates = false;

  Kernel build() const;
  bool operator==(const TopKRecipe&) const = default;
};

/// `top_k` as a step of another operator. `out` is dense and not empty.
void select_top(Call& call, const Strided& rows, const Bounds::Given& given, const Strided& out);

}  // namespace tilewright::ops
