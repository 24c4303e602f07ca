// The product on a CPU, in blocks that suit its caches.
#pragma once

#include "ops/product/product.h"

namespace tilewright::ops {

/// A block of the output is some *strips* of rows by some *panels* of columns. One step of B stays
/// in the second cache while the strips run past it. Strips and panels beyond the edges are
/// skipped.
///
/// It takes the `Operands`, and then the two numbers of a `CpuBlock`.
struct CpuRecipe {
  Product product;
  bool has_few_rows;
  int panel_columns;
  int depth;  ///< Of a step.

  /// With the panels and steps that leave the least of them empty.
  static CpuRecipe fitting(const Product& product, bool has_few_rows, int64_t columns,
                           int64_t depth);

  int strip_rows() const { return has_few_rows ? 4 : 24; }
  int most_strips() const { return has_few_rows ? 8 : 86; }
  int most_panels() const;
  Kernel build() const;
  bool operator==(const CpuRecipe&) const = default;
};

struct CpuBlock {
  int64_t strips, panels;
};

/// The size with which the busiest of so many threads is estimated to end soonest.
CpuBlock choose_block(const CpuRecipe& recipe, int64_t rows, int64_t columns, int threads);

}  // namespace tilewright::ops
