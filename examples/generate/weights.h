// The sizes and the weights of a Llama model, checked and brought to a device.
#pragma once

#include <tilewright/ops.h>

#include "gguf.h"

namespace generate {

namespace tw = tilewright;

struct Sizes {
  Sizes(const Gguf& file, int64_t vocabulary);

  int64_t vocabulary, layers, width, hidden, heads, kv_heads, head, context;
  double eps;
};

/// Floats, or blocks as `prepare_weight` gives them.
using Matrix = std::variant<tw::ops::Array, tw::ops::PreparedWeight>;

/// Matrices that multiply the same input. If they have one type, they are joined in one.
using Stack = std::vector<Matrix>;

struct Layer {
  tw::ops::Array attention_norm, hidden_norm;
  Stack qkv, gate_up;
  Matrix out, down;
};

struct Weights {
  Weights(Gguf& file, const Sizes& sizes, tw::Device& device);

  Matrix embedding, head;
  tw::ops::Array frequencies, last_norm;
  std::vector<Layer> layers;
  int64_t bytes_for_a_token = 0;  ///< That a step must read.
};

/// It is zeros without `data`.
tw::ops::Array make_array(tw::Device& device, tw::Type type, std::vector<int64_t> shape,
                          const void* data = nullptr);

}  // namespace generate
