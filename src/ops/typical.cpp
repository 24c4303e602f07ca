#include "ops/typical.h"

#include <fmt/format.h>

#include <array>
#include <span>

#include "support/integers.h"

namespace tilewright::ops {
namespace {

using Calls = std::vector<std::string>;

struct Weight {
  int n, k;
};

constexpr std::array kTokens{1, 16, 128, 1024, 4096, 16384};
constexpr std::array kHidden{Weight{0, 7168}};
constexpr std::array kWeights{Weight{2048, 7168}, Weight{7168, 3072}, Weight{7168, 16384},
                              Weight{24576, 1536}};

/// Each pattern, for each weight and each number of tokens. `gn` and `gk` count groups of 128.
Calls each(std::initializer_list<std::string_view> patterns,
           std::span<const Weight> weights = kHidden, std::span<const int> tokens = kTokens) {
  Calls calls;
  for (const std::string_view pattern : patterns) {
    for (const auto [n, k] : weights) {
      for (const int m : tokens) {
        calls.push_back("{" +
                        fmt::format(fmt::runtime(pattern), fmt::arg("m", m), fmt::arg("n", n),
                                    fmt::arg("k", k), fmt::arg("gn", pieces(n, 128)),
                                    fmt::arg("gk", pieces(k, 128))) +
                        "}");
      }
    }
  }
  return calls;
}

}  // namespace

Calls typical_quantize() {
  return each({R"("x": "bf16[{m},{k}]", "format": "e4m3")",
               R"("x": "bf16[{m},{k}]", "format": "e2m1")",
               R"("x": "bf16[{m},{k}]", "format": "int8")"});
}

Calls typical_rms_norm_quantize() {
  return each({R"("x": "bf16[{m},{k}]", "weight": "bf16[{k}]", "eps": 1e-6, "format": "e4m3")"});
}

Calls typical_swiglu_quantize() {
  return each({R"("x": "bf16[{m},6144]", "limit": 10, "format": "e4m3")"});
}

Calls typical_rms_norm() {
  return each({R"("x": "bf16[{m},{k}]", "weight": "bf16[{k}]", "eps": 1e-6)"});
}

Calls typical_layer_norm() {
  return each({R"("x": "bf16[{m},{k}]", "weight": "bf16[{k}]", "bias": "bf16[{k}]", "eps": 1e-5)"});
}

Calls typical_norm_backward() {
  return each(
      {R"("dy": "bf16[{m},{k}]", "x": "bf16[{m},{k}]", "weight": "bf16[{k}]", "eps": 1e-6)"},
      kHidden, std::span(kTokens).last(3));
}

Calls typical_matmul() {
  return each({R"("a": "bf16[{m},{k}]", "b": "bf16[{n},{k}]", "transpose_b": true)"}, kWeights);
}

Calls typical_prepare_weight() {
  return each({R"("weight": "bf16[{n},{k}]", "format": "fp8_block")"}, kWeights,
              std::span(kTokens).first(1));
}

Calls typical_linear() {
  return each({R"("x": "bf16[{m},{k}]", "weight": "e4m3[{n},{k}]", "is_prepared": true,
                  "weight_scales": "fp32[{gn},{gk}] powers", "amax_floor": 1e-4)"},
              kWeights);
}

}  // namespace tilewright::ops
