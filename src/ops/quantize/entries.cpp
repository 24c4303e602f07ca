#include "ops/entries.h"

#include "ops/norm/reference.h"
#include "ops/quantize/reference.h"
#include "ops/typical.h"

namespace tilewright::ops::entries {
namespace {

/// A quantiser's parameters end alike.
std::vector<Operator::Parameter> then_scheme(std::vector<Operator::Parameter> own) {
  own.insert(own.end(), {{"format", Word},
                         {"group", Integer, kOptional},
                         {"scale", Word, kOptional},
                         {"amax_floor", Real, kOptional}});
  return own;
}

std::string_view format_in(auto v) { return word(v.last(4)[0]); }

QuantizeOptions options_in(auto v) {
  return {maybe<int64_t>(v.last(3)[0]), word(v.last(2)[0]), maybe<double>(v.back())};
}

Reference quantized(const Outcome& x, Known v) {
  return quantize_reference(x, request_for(x.columns(), format_in(v), options_in(v)));
}

Calls typical_quantize() {
  return typical_calls({R"("x": "bf16[{m},{k}]", "format": "e4m3")",
                        R"("x": "bf16[{m},{k}]", "format": "e2m1")",
                        R"("x": "bf16[{m},{k}]", "format": "int8")"});
}

Calls typical_rms_norm_quantize() {
  return typical_calls(
      {R"("x": "bf16[{m},{k}]", "weight": "bf16[{k}]", "eps": 1e-6, "format": "e4m3")"});
}

Calls typical_swiglu_quantize() {
  return typical_calls({R"("x": "bf16[{m},6144]", "limit": 10, "format": "e4m3")"});
}

}  // namespace

std::vector<Operator> quantisers() {
  return {
      {"quantize", then_scheme({{"x", kTensor}}), 2,
       [](Values v, Launch launch, const Loc& loc) {
         quantize(tensor(v[0]), format_in(v), options_in(v), launch, loc);
       },
       [](Known v) { return quantized(without_slack(tensor(v[0])), v); }, typical_quantize},
      {"quantize_in_place", then_scheme({{"x", UpdatedTensor}}), 0,
       [](Values v, Launch launch, const Loc& loc) {
         quantize_in_place(tensor(v[0]), format_in(v), options_in(v), launch, loc);
       },
       [](Known v) {
         return quantize_in_place_reference(
             without_slack(tensor(v[0])),
             request_for(tensor(v[0]).columns(), format_in(v), options_in(v)));
       },
       typical_quantize},
      {"rms_norm_quantize",
       then_scheme({{"x", kTensor}, {"weight", kTensor, kOptional}, {"eps", Real}}), 2,
       [](Values v, Launch launch, const Loc& loc) {
         rms_norm_quantize(tensor(v[0]), maybe<TensorView>(v[1]), format_in(v), options_in(v),
                           {real(v[2])}, launch, loc);
       },
       [](Known v) {
         return quantized(
             norm_reference(false, tensor(v[0]), maybe<Matrix>(v[1]), {}, real(v[2])).outcomes[0],
             v);
       },
       typical_rms_norm_quantize},
      {"swiglu_quantize",
       then_scheme(
           {{"x", kTensor}, {"limit", Real, kOptional}, {"row_weights", kTensor, kOptional}}),
       2,
       [](Values v, Launch launch, const Loc& loc) {
         swiglu_quantize(tensor(v[0]), format_in(v), options_in(v),
                         {maybe<double>(v[1]), maybe<TensorView>(v[2])}, launch, loc);
       },
       [](Known v) {
         return quantized(swiglu_reference(tensor(v[0]), maybe<double>(v[1]), maybe<Matrix>(v[2])),
                          v);
       },
       typical_swiglu_quantize},
      {"swiglu",
       {{"gate", kTensor},
        {"up", kTensor},
        {"limit", Real, kOptional},
        {"row_weights", kTensor, kOptional}},
       1,
       [](Values v, Launch launch, const Loc& loc) {
         swiglu(tensor(v[0]), tensor(v[1]), {maybe<double>(v[2]), maybe<TensorView>(v[3])}, launch,
                loc);
       },
       [](Known v) {
         return Reference{{swiglu_reference(tensor(v[0]), tensor(v[1]), maybe<double>(v[2]),
                                            maybe<Matrix>(v[3]))}};
       },
       [] { return for_serving(R"("gate": "bf16[{m},{k}]", "up": "bf16[{m},{k}]")"); }},
  };
}

}  // namespace tilewright::ops::entries
