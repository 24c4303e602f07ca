// The product of floats and a GGUF weight, by dot products of bytes.
#pragma once

#include "ops/gguf/panels.h"

namespace tilewright::ops {

/// How the activations are quantised.
Request activation_request(const BlockFormat& format);

Array linear_of_blocks(Call& call, const Activations& x, const Panels& weight,
                       const LinearOptions& options, Type out);

}  // namespace tilewright::ops
