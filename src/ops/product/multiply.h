// Running a product, for the operators that are one.
#pragma once

#include "ops/formats/weight.h"
#include "ops/product/grouping.h"
#include "ops/product/schedule.h"

namespace tilewright::ops {

/// The left side, as the kernels take it. What it lacks is absent.
struct LeftSide {
  Strided values;
  Strided scales;                  ///< Of FP8, for each 128 of a row.
  Strided factors;                 ///< One for each row.
  bool are_scales_padded = false;  ///< So that they suit TMA for any number of rows.

  LeftSide some_rows(int64_t first, int64_t count) const;
};

struct Multiplication {
  Product product;
  LeftSide a;
  Matrices b;  ///< Its values are K x N unless the product transposes them.
  Strided bias;
  double least_amax = 0;
  Grouping* grouping = nullptr;

  /// Of floats of that type, or of what they will be coded as.
  static Multiplication with_weight(const Matrices& weight, Type floats, std::string_view x_format);
  void set_left(const LeftSide& side);
  /// Checks and takes what is done to the sums, and allocates the result. `like` is the tensor of
  /// `a`.
  Array add_result(Call& call, const TensorView& like, const MaybeTensor& bias,
                   std::string_view activation, Type type);
  /// Whether Hopper's own kernel can do it.
  bool suits_ring(const Machine& machine) const;
  /// In a rehearsal, for any number of rows in a range.
  void run(Call& call, const Strided& out, int64_t fewest = 1, int64_t most = INT64_MAX) const;

 private:
  void run_grouped(Call& call, const Strided& out) const;
  /// One kernel: that which suits so many rows, of each of so many experts. Only Hopper's has a
  /// schedule.
  void launch(Call& call, const Strided& out, int64_t rows, const std::optional<Schedule>& schedule,
              int64_t experts = 1) const;
};

}  // namespace tilewright::ops
