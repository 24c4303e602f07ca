// Running a product, for the operators that are one.
#pragma once

#include "ops/call.h"
#include "ops/product/product.h"

namespace tilewright::ops {

struct Multiplication {
  Product product;
  Strided a, b, bias, a_scales, b_scales;
  double least_amax = 0;
  bool are_a_scales_padded = false;  ///< So that they suit TMA for any number of rows.

  int64_t columns() const { return product.transpose_b ? b.rows() : b.columns(); }
  /// Checks and takes what is done to the sums, and allocates the result. `like` is the tensor of
  /// `a`.
  Array add_result(Call& call, const TensorView& like, const MaybeTensor& bias,
                   std::string_view activation, Type type);
  /// Whether Hopper's own kernel can do it.
  bool suits_ring(const Machine& machine) const;
  /// In a rehearsal, for any number of rows in a range.
  void run(Call& call, const Array& out, int64_t fewest = 1, int64_t most = INT64_MAX) const;
  /// One kernel: that which suits so many rows.
  void launch(Call& call, const Strided& out, int64_t rows) const;
};

/// `linear`, with the weight's tensors as they are given.
Array linear(const Activations& x, const QuantizedView& weight, bool is_prepared,
             const LinearOptions& options, const LaunchOptions& launch, const Loc& loc);

}  // namespace tilewright::ops
