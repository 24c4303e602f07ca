// The formats, as a scalar model.
#pragma once

#include "ops/formats/format.h"
#include "ops/reference.h"

namespace tilewright::ops {

/// As a `Weight`, or as `Activations`, which are never prepared.
struct KnownOperand {
  Matrix values;
  MaybeMatrix scales, extra;
  std::string_view format;
  int64_t columns = 0;
};

/// Each is a function of an element's row and column.
struct CodedModel {
  Format format;
  int64_t columns;
  Entries code, zero, scale, outer;
  double bytes = 0;  ///< That coding it takes.

  /// For a product of that type. If it has 16 bits, all but the outer scale is rounded to it.
  Entries values(Type multiplied) const;
};

CodedModel encoded(const Matrix& x, const Coding& coding);
CodedModel as_given(const KnownOperand& given, const Coding& coding);
/// Of a weight that is prepared, or that is codes of FP8.
CodedModel weight_model(const KnownOperand& weight);
/// N. It refuses a weight that has none.
int64_t rows_of_each(const Matrix& weight);
/// The code in a column of a matrix of bytes that hold several each.
double unpacked(const Matrix& bytes, Type code, int64_t row, int64_t column);

Reference prepare_weight_reference(const KnownOperand& weight, std::string_view format,
                                   std::optional<int64_t> group);

}  // namespace tilewright::ops
