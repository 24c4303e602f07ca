// The values of inputs, on the host one at a time and on a device all at once.
#pragma once

#include "bench/job.h"

namespace tilewright::bench {

ops::Matrix values_of(const Input& input, uint32_t seed);

/// Gives `tensor` those same values.
void fill(const TensorView& tensor, const Input& input, uint32_t seed, Stream stream);

}  // namespace tilewright::bench
