// Transcendental functions that give the same bits on every target.
#pragma once

#include "ir/stmt.h"

namespace tilewright {

/// Writes exp, exp2, log, log2, log1p, pow, tanh, sin, cos and erf on `f32` as IEEE arithmetic that
/// is good to 2 ulp for every argument. Special values are as in C. Those on `f64` stay as they
/// are.
///
/// It runs once narrow floats have been widened, and after multiplies and adds have been fused.
Block expand_portable_math(const Block& block);

}  // namespace tilewright
