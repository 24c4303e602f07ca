// The quantisers, as a scalar model that shares none of the kernels' arithmetic on bits.
#pragma once

#include "ops/quantize/quantize.h"
#include "ops/reference.h"

namespace tilewright::ops {

/// The codes and the scales. Values with no slack give exact ones.
Reference quantize_reference(const Outcome& x, const Request& request);
Reference quantize_in_place_reference(const Outcome& x, const Request& request);
Outcome swiglu_reference(const Matrix& gates, const Matrix& ups, std::optional<double> limit,
                         const MaybeMatrix& row_weights);
/// Of the two halves, in `f32`.
Outcome swiglu_reference(const Matrix& x, std::optional<double> limit,
                         const MaybeMatrix& row_weights);

}  // namespace tilewright::ops
