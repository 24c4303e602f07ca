// Matrices of codes and scales, as checkpoints and quantisers lay them out.
#pragma once

#include "ops/formats/format.h"

namespace tilewright::ops {

/// The experts' matrices lie one below the other. What its format lacks is absent.
struct Coded {
  Format format;
  int64_t columns;
  Strided codes;  ///< Narrow ones are dense bytes, with the first code in the lowest bits.
  int group = 0;
  int group_rows = 1;     ///< In FP8, so many rows are sure to share all their scales.
  Strided scales, zeros;  ///< By groups.
  Strided outer;          ///< By matrix, and then by row. Activations are one matrix.
};

/// The columns that so many elements of a tensor of codes hold.
int64_t columns_in(Format format, int64_t elements);

/// Checks what a caller gave as `name`. FP8 may have the scales of any of its formats.
Coded read_coded(Call& call, const std::string& name, const QuantizedView& given,
                 const Coding& coding);

/// With room for what `coding` makes of so many floats, and its outer scales if a request has them.
Coded allocate_coded(Call& call, const Coding& coding, Type input, int64_t rows, int64_t columns);
/// Where a request's quantiser puts its scales.
Strided requested_scales(const Coded& coded);

/// What `MeasureRecipe` gives.
Strided measure(Call& call, const Strided& x, bool sums, double divisor, double least);
/// `live_rows` may be absent.
Coded encode(Call& call, const Strided& x, const Coding& coding, const Strided& live_rows = {});
/// All but the outer scales.
Strided decode(Call& call, const Coded& coded, Type to);

/// Integers of 8 or 4 bits as bytes, perhaps transposed.
Strided as_bytes(Call& call, const Strided& integers, Type type, bool transposes);

}  // namespace tilewright::ops
