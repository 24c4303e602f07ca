// The runner's checks: that each operator passes them, and that a wrong one does not.
#include <gtest/gtest.h>

#include <algorithm>

#include "bench/check.h"
#include "bench/inputs.h"
#include "bench/station.h"

namespace tilewright::bench {
namespace {

Case case_of(const std::string& type, const std::string& args) {
  Case c = read_case({{"type", type}, {"args", Json::parse(args)}}, "", "");
  EXPECT_FALSE(c.refusal) << c.refusal->message;
  return c;
}

class Checks : public testing::TestWithParam<DeviceId::Kind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceId::Cuda && Device::cuda_count() == 0) GTEST_SKIP() << "no GPU";
  }
  static Device& device() { return Device::get({GetParam()}); }

  /// `rms_norm`, after whose run `spoil` is given the stream and the result.
  template <class Spoil>
  Json measure_spoiled(Spoil spoil, int samples) {
    static Spoil* current = nullptr;
    current = &spoil;
    ops::Operator wrong = *find_operator("rms_norm");
    wrong.run = [](ops::Operator::Values v, const LaunchOptions& launch, const Loc&) {
      (*current)(launch.stream, ops::rms_norm(std::get<TensorView>(v[0]), {}, {}, launch));
    };
    Case c = case_of("rms_norm", R"({"x": "fp32[40,128]", "eps": 1e-6})");
    c.job.steps[0].op = &wrong;
    const Settings settings{.protocol = "graph", .samples = samples};
    return Station(device(), settings, Sensors()).measure(c);
  }
};

INSTANTIATE_TEST_SUITE_P(, Checks, testing::Values(DeviceId::Host, DeviceId::Cuda));

TEST_P(Checks, EachOperatorAgreesWithItsReferenceEverywhere) {
  const std::string norm = R"("x": "bf16[2,3,200]", "weight": "fp32[200]", "eps": 1e-3)";
  const std::string qkv =
      R"("q": "bf16[2,12,4,32]", "k": "bf16[2,10,2,32]", "v": "bf16[2,10,2,16]")";
  const std::string sparse = R"("q": "bf16[2,5,4,40]", "kv": "bf16[2,9,2,40]", "causal": true,
                                "indices": "int32[2,5,2,20] below 10", "sinks": "fp32[4]")";
  const std::string split = R"("scale": "fp32[3] scales", "base": "fp32[24]", "iterations": 7, )";
  const std::string mixes = R"("mixes": "fp32[2,3,24]")";
  const std::string shares = R"(, "d_pre": "fp32[2,3,4]", "d_comb": "fp32[2,3,4,4]")";
  const std::string pre = split + R"("x": "bf16[2,3,4,40]", "weight": "fp32[24,160]")";
  const std::string post =
      R"("f": "fp16[5,40]", "x": "fp16[5,3,40]", "post": "fp32[5,3]", "comb": "fp32[5,3,3]")";
  const std::string gate = R"("x": "bf16[5,4,40]", "k": "bf16[5,4,40]", "v": "bf16[5,40]",
                              "x_weight": "bf16[4,40]", "k_weight": "fp32[4,40]")";
  const std::string taps = R"("gate_weight": "fp16[40]", "value_weight": "fp32[40]",
                              "taps": "fp16[4,40]", "dilation": 2, )";
  const std::string conv =
      taps + R"("x": "fp16[2,9,40]", "k": "fp16[2,9,40]", "v": "fp16[2,9,40]")";
  const std::vector<std::pair<std::string, std::string>> calls{
      {"hc_split_sinkhorn", split + mixes},
      {"hc_split_sinkhorn_backward", split + mixes + shares + R"(, "d_post": "fp32[2,3,4]")"},
      {"mhc_pre", pre},
      {"mhc_pre", R"("x": "fp16[5,2,40]", "weight": "fp32[2,80]", "scale": "fp32[1] scales",
                     "base": "fp32[2]")"},
      {"mhc_pre_backward",
       pre + shares + R"(, "dy": "bf16[2,3,40]", "d_mixes": "fp32[2,3,24]", )" + mixes},
      {"mhc_post", post},
      {"mhc_post_backward", post + R"(, "d_out": "fp16[5,3,40]")"},
      {"engram_gate", gate},
      {"engram_gate_backward", gate + R"(, "dy": "bf16[5,4,40]")"},
      {"engram_conv", conv},
      {"engram_conv_backward", conv + R"(, "dy": "fp16[2,9,40]")"},
      {"engram_decode",
       taps + R"("x": "fp16[2,40]", "embedding": "fp16[2,24]", "state": "fp16[2,7,40]",
                                  "k_projection": "fp16[24,40]", "v_projection": "fp16[24,40]")"},
      {"quantize", R"("x": "bf16[64,640]", "format": "e4m3", "scale": "fp32")"},
      {"quantize", R"("x": "fp32[5,100]", "format": "e2m1")"},
      {"quantize_in_place", R"("x": "fp16[5,100]", "format": "int8")"},
      {"rms_norm_quantize", norm + R"(, "format": "e4m3")"},
      {"swiglu_quantize",
       R"("x": "bf16[5,400]", "limit": 3, "row_weights": "fp32[5]", "format": "int8")"},
      {"swiglu", R"("gate": "fp16[5,40]", "up": "fp16[5,40]", "limit": 1)"},
      {"embedding", R"("tokens": "int32[2,3] below 9", "table": "bf16[9,40]")"},
      {"embedding", R"("tokens": "int32[5] below 16", "table": "int32[16,52]", "table_columns": 256,
                       "table_format": "gguf_q6_k", "table_scales": "fp16[16]")"},
      {"rope", R"("x": "fp32[2,3,4,24]", "positions": "int32[3] below 9999",
                  "frequencies": "fp32[8] scales", "interleaved": true)"},
      {"write_cache",
       R"("cache": "fp16[3,4,2,8]", "slots": "int32[5] below 14", "x": "fp32[5,2,8]")"},
      {"sample", R"("logits": "bf16[2,9,300]", "draws": "fp32[2,9]", "top_k": 40, "top_p": 0.7)"},
      {"linear", R"("x": "fp32[3,40]", "weight": "fp16[24,40]", "out_dtype": "fp32")"},
      {"rms_norm", norm},
      {"layer_norm", norm + R"(, "bias": "bf16[200]")"},
      {"rms_norm_backward", norm + R"(, "dy": "bf16[2,3,200]")"},
      {"layer_norm_backward", norm + R"(, "dy": "bf16[2,3,200]")"},
      {"matmul",
       R"("a": "fp32[5,40]", "b": "fp32[40,24]", "bias": "fp32[5,24]", "activation": "gelu")"},
      {"prepare_weight", R"("weight": "bf16[130,136]", "format": "fp8_block")"},
      {"linear", R"("x": "bf16[3,144]", "weight": "e4m3[136,144]", "amax_floor": 0,
                    "weight_scales": "fp32[2,2] scales", "activation": "silu")"},
      {"matmul", R"("a": "int8[5,40]", "b": "int8[80,12]", "in_dtype": "int4")"},
      {"prepare_weight", R"("weight": "bf16[2,20,136]", "format": "int4", "group": 32)"},
      {"prepare_weight", R"("weight": "bf16[2,20,136]", "format": "nvfp4")"},
      {"prepare_weight", R"("weight": "fp32[20,136]", "format": "ternary")"},
      {"prepare_weight", R"("weight": "fp16[2,130,40]", "format": "fp8_tensor")"},
      {"linear", R"("x": "bf16[3,144]", "weight": "int32[20,32]", "weight_format": "nvfp4",
                    "weight_columns": 144, "weight_scales": "int8[9,32] below 32",
                    "weight_extra": "fp32[20,1] scales", "x_format": "nvfp4")"},
      {"prepare_weight", R"("weight": "uint8[19,36] below 100", "format": "gguf_q4_0")"},
      {"linear", R"("x": "bf16[3,64]", "weight": "int32[19,14]", "weight_format": "gguf_iq4_nl",
                    "weight_columns": 64, "weight_scales": "fp16[64]", "bias": "fp32[19]")"},
      {"linear", R"("x": "fp32[2,256]", "weight": "int32[16,52]", "weight_format": "gguf_q6_k",
                    "weight_columns": 256, "weight_scales": "fp16[16]", "out_dtype": "fp32")"},
      {"grouped_linear", R"("x": "bf16[3,9,48]", "weight": "bf16[3,24,48]",
                            "counts": "int32[3] below 9")"},
      {"route", R"("logits": "fp32[9,40]", "k": 3, "scoring": "sigmoid", "groups": 5,
                   "top_groups": 2, "bias": "fp32[40] scales")"},
      {"permute", R"("x": "bf16[9,40]", "experts": "int32[9,3] zipf 8", "count": 5)"},
      {"combine", R"("rows": "bf16[9,40]", "places": "int32[5,3] below 10",
                     "weights": "fp32[5,3]")"},
      {"moe", R"("x": "bf16[7,144]", "weights": "fp32[7,2]", "experts": "int32[7,2] uniform 4",
                 "gate_up": "e4m3[3,320,144]", "gate_up_scales": "fp32[3,3,2] powers",
                 "down": "e4m3[3,144,160]", "down_scales": "fp32[3,2,2] powers", "limit": 9)"},
      {"index_scores", R"("q": "e4m3[9,5,32]", "k": "e4m3[70,32]", "k_scales": "fp32[70] scales",
                         "weights": "fp32[9,5]", "starts": "int32[9] below 20",
                         "ends": "int32[9] below 90")"},
      {"index_scores", R"("q": "e4m3[2,2,8,32]", "q_scales": "fp32[2,2,8] scales",
                         "k": "e4m3[5,64,32]", "k_scales": "fp32[5,64] scales",
                         "weights": "bf16[2,2,8]", "page_table": "int32[2,3] below 6")"},
      {"index_scores", R"("q": "uint8[3,4,32]", "q_scales": "ue8m0[3,4,2] powers",
                         "k": "uint8[50,32]", "k_scales": "ue8m0[50,2] powers",
                         "weights": "fp32[3,4]")"},
      {"top_k", R"("scores": "bf16[9,300]", "k": 40, "ends": "int32[9] below 400")"},
      {"attention", qkv + R"(, "causal": true, "window": 7, "sinks": "bf16[4]", "softcap": 9)"},
      {"attention", R"("q": "e4m3[2,3,4,32]", "k": "e4m3[5,16,2,32]", "v": "e4m3[5,16,2,16]",
                      "page_table": "int32[2,9] below 5", "key_lengths": "int32[2] below 144",
                      "k_descale": "fp32[2,2] scales", "v_descale": "fp32[2] scales")"},
      {"latent_attention", R"("q": "e4m3[2,3,4,40]", "kv": "e4m3[5,16,40]", "value_dim": 32,
                             "page_table": "int32[2,9] below 6", "key_lengths": "int32[2] below 144",
                             "kv_descale": "fp32[1] scales", "causal": true)"},
      {"sparse_attention", sparse + R"(, "value_dim": 32, "lengths": "int32[2,5] below 20")"},
      {"sparse_attention_backward", sparse + R"(, "d_out": "bf16[2,5,4,32]", "scale": 0.02,
                                               "out": "bf16[2,5,4,32]", "lse": "fp32[2,5,4]")"},
      {"sparse_decode", R"("q": "bf16[1,2,2,576]", "cache": "uint8[3,4,656] below 64",
                          "indices": "int32[1,2,9] below 13")"},
      {"sparse_decode", R"("q": "bf16[1,2,2,512]", "cache": "uint8[3,4,584] below 64",
                          "indices": "int32[1,2,9] below 13", "extra_indices": "int32[1,2,5] below 7",
                          "extra_cache": "uint8[3,2,584] below 64")"},
      {"attention_backward", qkv + R"(, "d_out": "bf16[2,12,4,16]", "out": "bf16[2,12,4,16]",
                                     "lse": "fp32[2,12,4]", "d_lse": "fp32[2,12,4]", "causal": true,
                                     "scale": 0.02, "sinks": "fp32[4]", "softcap": 2)"}};
  for (const ops::Operator& entry : ops::operators())
    EXPECT_GT(std::ranges::count(calls, entry.name, &decltype(calls)::value_type::first), 0);
  for (const auto& [type, args] : calls) {
    const Case c = case_of(type, "{" + args + "}");
    Trial trial(c.job, 1, device(), nullptr);
    trial.run();
    const Json record = Check(trial, INT64_MAX).look();
    EXPECT_EQ(at(record, "/failure"), Json()) << args;
    EXPECT_LE(static_cast<double>(trial.allocated_bytes()), c.cost.memory_bytes + 64) << args;
  }
}

TEST_P(Checks, OneWrongElementRemovesTheMetrics) {
  const Json outcome = measure_spoiled(
      [](Stream stream, const ops::Array& y) { device().clear(y.data, sizeof(float), stream); }, 8);
  EXPECT_EQ(outcome["reason"], "check_failed");
  EXPECT_TRUE(
      text_of(outcome["message"]).starts_with("before timing, result 0 of `rms_norm` has 0"));
  EXPECT_TRUE(outcome["metrics"].empty());
}

TEST_P(Checks, ANanIsFoundWhereNoSampleLies) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const Json outcome = measure_spoiled(
      [&](Stream stream, const ops::Array& y) {
        device().copy(static_cast<float*>(y.data) + 77, &nan, sizeof nan, stream);
      },
      1);
  EXPECT_TRUE(text_of(outcome["message"]).ends_with("unwritten or not finite"));
}

TEST_P(Checks, AFaultOnlyInTheTimedCallsIsFound) {
  int calls = 0;
  const Json outcome = measure_spoiled(
      [&](Stream stream, const ops::Array& y) {
        if (++calls > 49) device().clear(y.data, sizeof(float), stream);  // 48 copies, and a check.
      },
      8);
  EXPECT_TRUE(text_of(outcome["message"]).starts_with("after timing"));
  EXPECT_TRUE(outcome["metrics"].empty());
}

TEST(Places, AreDistinctAndReachPastThirtyTwoBits) {
  const std::vector<int64_t> places = places_to_check(65537, 65536, 64);
  const std::set<int64_t> distinct(places.begin(), places.end());
  EXPECT_EQ(distinct.size(), 64U);
  for (const int64_t place : {0L, 65535L, (1L << 31) - 1, 1L << 31, 1L << 32, (1L << 32) + 65535})
    EXPECT_TRUE(distinct.contains(place)) << place;
  EXPECT_EQ(places_to_check(2, 3, 64), (std::vector<int64_t>{0, 1, 2, 3, 4, 5}));
}

TEST(Validation, HasEachFiniteBf16AsALargestMagnitude) {
  const Case c = validation_cases().at(0);
  const ops::Matrix x = values_of(std::get<Input>(c.job.steps[0]["x"]), 0);
  std::set<std::pair<bool, double>> peaks;
  for (int64_t row = 0; row < x.rows(); ++row) {
    const double peak = x.at(row, row % x.columns());
    ASSERT_TRUE(std::isfinite(peak) && std::abs(x.at(row, 5)) <= std::abs(peak));
    peaks.emplace(std::signbit(peak), peak);
  }
  EXPECT_EQ(peaks.size(), 65280U);
}

}  // namespace
}  // namespace tilewright::bench
