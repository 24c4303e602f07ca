// Stating exactly the arithmetic that a kernel does. The C and CUDA compilers add nothing to it.
#pragma once

#include "ir/stmt.h"

namespace tilewright {

/// Computes on narrow floats in `f32` and on 4-bit integers in 8 bits, rounding each result back;
/// fuses each multiply that feeds an add; and with `fast_math`, approximates division, roots,
/// exponentials and logarithms of `f32`.
Block state_arithmetic(const Block& body, bool fast_math);

}  // namespace tilewright
