// One sequence of a Llama model, on Tilewright's operators.
#pragma once

#include <array>

#include "weights.h"

namespace generate {

/// Gives the operators the same addresses after every `rewind`, as a graph needs.
class Arena : public tw::Caller {
 public:
  explicit Arena(tw::Device& device) : device_(device) {}

  void* allocate(int parameter, tw::Type type, std::span<const int64_t> shape) override;
  void rewind() { block_ = used_ = 0; }

 private:
  tw::Device& device_;
  std::vector<std::pair<tw::Handle, size_t>> blocks_;
  size_t block_ = 0, used_ = 0;
};

class Llama {
 public:
  /// It has room for `context` tokens.
  Llama(const Sizes& sizes, const Weights& weights, int64_t context,
        const tw::ops::SampleOptions& sampling, tw::Device& device);

  /// Appends tokens, and chooses the next by a `draw` from 0 to 1. A single one replays a graph.
  int32_t feed(std::span<const int32_t> tokens, float draw);
  /// Those from which it was chosen.
  std::vector<float> logits() const;

 private:
  static constexpr int64_t kAtOnce = 256;

  /// What changes between steps. It is copied to the device as a whole.
  struct Inputs {
    float draw;
    int32_t length;
    alignas(16) std::array<int32_t, kAtOnce> tokens, positions;
  };
  struct Cache {
    tw::ops::Array keys, values;
  };

  tw::ops::Array input(size_t offset, tw::Type type, int64_t count) const;
  /// Puts the work for so many tokens on the stream.
  void step(int64_t count);
  tw::ops::Array attend(const tw::ops::Array& x, const Layer& layer, const Cache& cache,
                        const tw::LaunchOptions& on) const;

  const Sizes& sizes_;
  const Weights& weights_;
  tw::ops::SampleOptions sampling_;
  tw::Device& device_;
  tw::Handle stream_, inputs_;
  std::vector<Cache> caches_;
  std::array<Arena, 2> arenas_;  ///< A layer's input lies in one, and all it makes in the other.
  tw::ops::Array logits_, next_;
  tw::Handle graph_;
  int32_t length_ = 0;
};

}  // namespace generate
