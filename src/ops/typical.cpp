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

/// Each pattern, for each weight and each number of tokens. `gn` and `gk` count groups of 128,
/// `wk` words of 4-bit codes, and `slots` the experts that the tokens choose.
Calls each(std::initializer_list<std::string_view> patterns,
           std::span<const Weight> weights = kHidden, std::span<const int> tokens = kTokens) {
  Calls calls;
  for (const std::string_view pattern : patterns) {
    for (const auto [n, k] : weights) {
      for (const int m : tokens) {
        calls.push_back("{" +
                        fmt::format(fmt::runtime(pattern), fmt::arg("m", m), fmt::arg("n", n),
                                    fmt::arg("k", k), fmt::arg("gn", pieces(n, 128)),
                                    fmt::arg("gk", pieces(k, 128)), fmt::arg("wk", k / 8),
                                    fmt::arg("slots", 8 * m)) +
                        "}");
      }
    }
  }
  return calls;
}

}  // namespace

Calls for_serving(const std::string& pattern) { return each({pattern}); }

Calls for_training(const std::string& pattern) {
  return each({pattern}, kHidden, std::span(kTokens).subspan(3, 2));
}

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
  return each({R"("a": "bf16[{m},{k}]", "b": "bf16[{n},{k}]", "transpose_b": true)",
               R"("a": "int8[{m},{k}]", "b": "int8[{n},{k}]", "transpose_b": true)"},
              kWeights);
}

Calls typical_prepare_weight() {
  return each({R"("weight": "bf16[{n},{k}]", "format": "fp8_block")",
               R"("weight": "bf16[{n},{k}]", "format": "int4")"},
              kWeights, std::span(kTokens).first(1));
}

Calls typical_linear() {
  return each({R"("x": "bf16[{m},{k}]", "weight": "e4m3[{n},{k}]", "weight_format": "fp8_block",
                  "weight_scales": "fp32[{gn},{gk}] powers")",
               R"("x": "bf16[{m},{k}]", "weight": "int32[{n},{wk}]", "weight_format": "int4",
                  "weight_columns": {k}, "weight_scales": "bf16[{gk},{n}] scales",
                  "weight_extra": "int8[{gk},{n}] below 8")"},
              kWeights);
}

Calls typical_grouped_linear() {
  return each(
      {R"("x": "bf16[{slots},{k}]", "weight": "e4m3[8,{n},{k}]", "weight_format": "fp8_block",
                  "weight_scales": "fp32[8,{gn},{gk}] powers", "counts": "int32[8] exactly {m}")"},
      std::span(kWeights).first(2), std::span(kTokens).first(5));
}

Calls typical_route() {
  return each({R"("logits": "fp32[{m},256]", "k": 8)",
               R"("logits": "fp32[{m},256]", "k": 8, "scoring": "sigmoid", "scale": 2.5,
                  "bias": "fp32[256] scales", "groups": 8, "top_groups": 4)",
               R"("logits": "fp32[{m},384]", "k": 6, "scoring": "sqrt_softplus", "scale": 2.5,
                  "bias": "fp32[384] scales")"});
}

Calls typical_permute() {
  return each({R"("x": "bf16[{m},{k}]", "experts": "int32[{m},8] uniform 256", "count": 256)"});
}

Calls typical_combine() {
  return each({R"("rows": "bf16[{slots},{k}]", "places": "int32[{m},8] below {slots}",
                  "weights": "fp32[{m},8] scales")"});
}

Calls typical_moe() {
  return each({R"("x": "bf16[{m},7168]", "weights": "fp32[{m},8] scales",
                  "experts": "int32[{m},8] uniform 32",
                  "gate_up": "e4m3[32,4096,7168]", "gate_up_scales": "fp32[32,32,56] powers",
                  "down": "e4m3[32,7168,2048]", "down_scales": "fp32[32,56,16] powers",
                  "gate_up_format": "fp8_block", "down_format": "fp8_block")"},
              kHidden, std::span(kTokens).first(5));
}

Calls typical_attention() {
  return each(
      {R"("q": "bf16[1,{m},32,128]", "k": "bf16[1,{m},8,128]", "v": "bf16[1,{m},8,128]", )"
       R"("causal": true)",
       R"("q": "e4m3[1,{m},32,128]", "k": "e4m3[1,{m},8,128]", "v": "e4m3[1,{m},8,128]", )"
       R"("causal": true)",
       R"("q": "bf16[16,1,32,128]", "k": "bf16[16,{m},8,128]", "v": "bf16[16,{m},8,128]")"});
}

/// The log-sum-exps are random, so a small scale must keep the weights finite.
Calls typical_attention_backward() {
  return each(
      {R"("q": "bf16[1,{m},8,128]", "k": "bf16[1,{m},8,128]", "v": "bf16[1,{m},8,128]", )"
       R"("d_out": "bf16[1,{m},8,128]", "out": "bf16[1,{m},8,128]", "lse": "f32[1,{m},8]", )"
       R"("causal": true, "scale": 0.005)"});
}

Calls typical_latent_attention() {
  return each({R"("q": "bf16[16,1,16,576]", "kv": "bf16[16,{m},576]")",
               R"("q": "bf16[16,2,128,576]", "kv": "bf16[16,{m},576]", "causal": true)",
               R"("q": "e4m3[16,1,16,576]", "kv": "e4m3[16,{m},576]")"});
}

Calls typical_sparse_attention() {
  return each({R"("q": "bf16[1,{m},128,576]", "kv": "bf16[1,8192,576]",
                  "indices": "int32[1,{m},2048] below 8192")",
               R"("q": "bf16[1,{m},64,512]", "kv": "bf16[1,8192,512]",
                  "indices": "int32[1,{m},640] below 8192", "sinks": "fp32[64]")"},
              kHidden, std::span(kTokens).first(5));
}

Calls typical_sparse_attention_backward() {
  return each({R"("q": "bf16[1,{m},64,512]", "kv": "bf16[1,32768,512]", "scale": 0.002,
                  "indices": "int32[1,{m},640] below 32768", "d_out": "bf16[1,{m},64,512]",
                  "out": "bf16[1,{m},64,512]", "lse": "f32[1,{m},64]")"},
              kHidden, std::span(kTokens).first(4));
}

/// Small bytes are finite, whatever type they belong to.
Calls typical_sparse_decode() {
  return each({R"("q": "bf16[{m},2,128,576]", "cache": "uint8[4096,64,656] below 64",
                  "indices": "int32[{m},2,2048] below 262144")",
               R"("q": "bf16[{m},2,64,512]", "cache": "uint8[4096,64,584] below 64",
                  "indices": "int32[{m},2,640] below 262144")"},
              kHidden, std::span(kTokens).first(3));
}

}  // namespace tilewright::ops
