// The product on a CPU, in blocks that suit its caches.
#pragma once

#include "ops/product/product.h"

namespace tilewright::ops {

/// A block of the output is some *strips* of rows by some *panels* of columns. Its sums and one
/// step of B stay in the second cache, and one step of a strip of A in the first. Strips and panels
/// beyond the edges are skipped.
///
/// It takes the `Operands`, and then the two numbers of a `CpuBlock`.
struct CpuRecipe {
  Product product;
  bool has_few_rows;

  int strip_rows() const { return has_few_rows ? 4 : 24; }
  Kernel build() const;
  bool operator==(const CpuRecipe&) const = default;
};

struct CpuBlock {
  int64_t strips, panels;
};

/// The size with which the busiest of so many threads is estimated to end soonest.
CpuBlock choose_block(const CpuRecipe& recipe, int64_t rows, int64_t columns, int threads);

}  // namespace tilewright::ops
