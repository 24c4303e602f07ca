// The product of a few rows on a CPU, where packing B would take longer than multiplying it.
#pragma once

#include "ops/product/product.h"

namespace tilewright::ops {

/// B is N x K, and each of its elements goes from memory straight into the sums of a tile's rows.
/// It takes the `Operands`.
struct CpuDotsRecipe {
  static constexpr int kRows = 4;  ///< Of a tile.

  Product product;

  /// Packed integers multiply so quickly that they overtake a second tile.
  static bool suits(const Product& product, int64_t rows) {
    return product.transpose_b && rows <= (product.operand.is_integer() ? kRows : 2 * kRows);
  }
  Kernel build() const;
  bool operator==(const CpuDotsRecipe&) const = default;
};

}  // namespace tilewright::ops
