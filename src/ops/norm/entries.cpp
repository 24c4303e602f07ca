#include "ops/entries.h"

#include "ops/norm/reference.h"
#include "ops/typical.h"

namespace tilewright::ops::entries {
namespace {

Calls typical_rms_norm() {
  return typical_calls({R"("x": "bf16[{m},{k}]", "weight": "bf16[{k}]", "eps": 1e-6)"});
}

Calls typical_layer_norm() {
  return typical_calls(
      {R"("x": "bf16[{m},{k}]", "weight": "bf16[{k}]", "bias": "bf16[{k}]", "eps": 1e-5)"});
}

Calls typical_norm_backward() {
  return typical_calls(
      {R"("dy": "bf16[{m},{k}]", "x": "bf16[{m},{k}]", "weight": "bf16[{k}]", "eps": 1e-6)"},
      kUsualRows, std::span(kUsualTokens).last(3));
}

}  // namespace

std::vector<Operator> norms() {
  const std::vector<Operator::Parameter> of_backward{
      {"dy", kTensor}, {"x", kTensor}, {"weight", kTensor, kOptional}, {"eps", Real}};
  return {
      {"rms_norm",
       {{"x", kTensor}, {"weight", kTensor, kOptional}, {"eps", Real}},
       1,
       [](Values v, Launch launch, const Loc& loc) {
         rms_norm(tensor(v[0]), maybe<TensorView>(v[1]), {real(v[2])}, launch, loc);
       },
       [](Known v) {
         return norm_reference(false, tensor(v[0]), maybe<Matrix>(v[1]), {}, real(v[2]));
       },
       typical_rms_norm},
      {"layer_norm",
       {{"x", kTensor},
        {"weight", kTensor, kOptional},
        {"bias", kTensor, kOptional},
        {"eps", Real}},
       1,
       [](Values v, Launch launch, const Loc& loc) {
         layer_norm(tensor(v[0]), maybe<TensorView>(v[1]), maybe<TensorView>(v[2]), {real(v[3])},
                    launch, loc);
       },
       [](Known v) {
         return norm_reference(true, tensor(v[0]), maybe<Matrix>(v[1]), maybe<Matrix>(v[2]),
                               real(v[3]));
       },
       typical_layer_norm},
      {"rms_norm_backward", of_backward, 2,
       [](Values v, Launch launch, const Loc& loc) {
         rms_norm_backward(tensor(v[0]), tensor(v[1]), maybe<TensorView>(v[2]), {real(v[3])},
                           launch, loc);
       },
       [](Known v) {
         return norm_backward_reference(false, tensor(v[0]), tensor(v[1]), maybe<Matrix>(v[2]),
                                        real(v[3]));
       },
       typical_norm_backward},
      {"layer_norm_backward", of_backward, 3,
       [](Values v, Launch launch, const Loc& loc) {
         layer_norm_backward(tensor(v[0]), tensor(v[1]), maybe<TensorView>(v[2]), {real(v[3])},
                             launch, loc);
       },
       [](Known v) {
         return norm_backward_reference(true, tensor(v[0]), tensor(v[1]), maybe<Matrix>(v[2]),
                                        real(v[3]));
       },
       typical_norm_backward},
  };
}

}  // namespace tilewright::ops::entries
