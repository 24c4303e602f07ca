#include "ops/entries.h"

#include "ops/experts/reference.h"
#include "ops/typical.h"

namespace tilewright::ops::entries {
namespace {

/// All but the tensors.
RouteOptions route_options(auto v) {
  return {.scoring = maybe<std::string_view>(v[2]).value_or("softmax"),
          .groups = maybe<int64_t>(v[4]).value_or(1),
          .top_groups = maybe<int64_t>(v[5]),
          .group_top = maybe<int64_t>(v[6]),
          .rank_logits = std::get<bool>(v[7]),
          .normalize = maybe<bool>(v[8]),
          .scale = maybe<double>(v[9]).value_or(1)};
}

MoeOptions moe_options(auto v) {
  const auto own = v.last(4);
  return {.limit = maybe<double>(own[0]),
          .first_expert = maybe<int64_t>(own[1]).value_or(0),
          .total_experts = maybe<int64_t>(own[2]),
          .x_format = word(own[3])};
}

Calls typical_route() {
  return typical_calls(
      {R"("logits": "fp32[{m},256]", "k": 8)",
       R"("logits": "fp32[{m},256]", "k": 8, "scoring": "sigmoid", "scale": 2.5,
                  "bias": "fp32[256] scales", "groups": 8, "top_groups": 4)",
       R"("logits": "fp32[{m},384]", "k": 6, "scoring": "sqrt_softplus", "scale": 2.5,
                  "bias": "fp32[384] scales")"});
}

Calls typical_permute() {
  return typical_calls(
      {R"("x": "bf16[{m},{k}]", "experts": "int32[{m},8] uniform 256", "count": 256)"});
}

Calls typical_combine() {
  return typical_calls({R"("rows": "bf16[{slots},{k}]", "places": "int32[{m},8] below {slots}",
                  "weights": "fp32[{m},8] scales")"});
}

Calls typical_moe() {
  return typical_calls({R"("x": "bf16[{m},7168]", "weights": "fp32[{m},8] scales",
                  "experts": "int32[{m},8] uniform 32",
                  "gate_up": "e4m3[32,4096,7168]", "gate_up_scales": "fp32[32,32,56] powers",
                  "down": "e4m3[32,7168,2048]", "down_scales": "fp32[32,56,16] powers",
                  "gate_up_format": "fp8_block", "down_format": "fp8_block")"},
                       kUsualRows, std::span(kUsualTokens).first(5));
}

}  // namespace

std::vector<Operator> experts() {
  return {
      {"route",
       {{"logits", kTensor},
        {"k", Integer},
        {"scoring", Word, kOptional},
        {"bias", kTensor, kOptional},
        {"groups", Integer, kOptional},
        {"top_groups", Integer, kOptional},
        {"group_top", Integer, kOptional},
        {"rank_logits", Flag},
        {"normalize", Flag, kOptional},
        {"scale", Real, kOptional},
        {"mask", kTensor, kOptional},
        {"experts", kTensor, kOptional}},
       2,
       [](Values v, Launch launch, const Loc& loc) {
         RouteOptions options = route_options(v);
         options.bias = maybe<TensorView>(v[3]);
         options.mask = maybe<TensorView>(v[10]), options.experts = maybe<TensorView>(v[11]);
         route(tensor(v[0]), std::get<int64_t>(v[1]), options, launch, loc);
       },
       [](Known v) {
         return route_reference(tensor(v[0]), std::get<int64_t>(v[1]), route_options(v),
                                maybe<Matrix>(v[3]), maybe<Matrix>(v[10]), maybe<Matrix>(v[11]));
       },
       typical_route},
      {"permute",
       {{"x", kTensor},
        {"experts", kTensor},
        {"count", Integer},
        {"first_expert", Integer, kOptional}},
       3,
       [](Values v, Launch launch, const Loc& loc) {
         permute(tensor(v[0]), tensor(v[1]), std::get<int64_t>(v[2]),
                 maybe<int64_t>(v[3]).value_or(0), launch, loc);
       },
       [](Known v) {
         return permute_reference(tensor(v[0]), tensor(v[1]), std::get<int64_t>(v[2]),
                                  maybe<int64_t>(v[3]).value_or(0));
       },
       typical_permute},
      {"combine",
       {{"rows", kTensor},
        {"places", kTensor},
        {"weights", kTensor, kOptional},
        {"add", kTensor, kOptional}},
       1,
       [](Values v, Launch launch, const Loc& loc) {
         combine(tensor(v[0]), tensor(v[1]), maybe<TensorView>(v[2]), maybe<TensorView>(v[3]),
                 launch, loc);
       },
       [](Known v) {
         return combine_reference(tensor(v[0]), tensor(v[1]), maybe<Matrix>(v[2]),
                                  maybe<Matrix>(v[3]));
       },
       typical_combine},
      {"moe",
       joined({{{"x", kTensor},
                {"weights", kTensor},
                {"experts", kTensor},
                {"add", kTensor, kOptional}},
               operand({"gate_up", "gate_up_scales", "gate_up_extra", "gate_up_format",
                        "gate_up_columns"}),
               operand({"down", "down_scales", "down_extra", "down_format", "down_columns"}),
               {{"limit", Real, kOptional},
                {"first_expert", Integer, kOptional},
                {"total_experts", Integer, kOptional},
                {"x_format", Word, kOptional}}}),
       1,
       [](Values v, Launch launch, const Loc& loc) {
         MoeOptions options = moe_options(v);
         options.add = maybe<TensorView>(v[3]);
         moe(tensor(v[0]), weight(v.subspan(4)), weight(v.subspan(4 + kOfWeight)), tensor(v[1]),
             tensor(v[2]), options, launch, loc);
       },
       [](Known v) {
         return moe_reference({tensor(v[0]), tensor(v[1]), tensor(v[2]), maybe<Matrix>(v[3])},
                              weight(v.subspan(4)), weight(v.subspan(4 + kOfWeight)),
                              moe_options(v));
       },
       typical_moe},
  };
}

}  // namespace tilewright::ops::entries
