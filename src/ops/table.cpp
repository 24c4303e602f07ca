#include "ops/table.h"

#include "ops/norm/reference.h"
#include "ops/product/multiply.h"
#include "ops/product/reference.h"
#include "ops/quantize/reference.h"
#include "ops/typical.h"

namespace tilewright::ops {
namespace {

using Values = Operator::Values;
using Known = Operator::Known;
using Launch = const LaunchOptions&;
using enum Operator::Parameter::Kind;

constexpr bool kOptional = true;
constexpr auto kTensor = Operator::Parameter::Tensor;

template <class T, class Value>
std::optional<T> maybe(const Value& value) {
  const T* given = std::get_if<T>(&value);
  return given != nullptr ? std::optional(*given) : std::nullopt;
}

template <class Tensor>
const Tensor& tensor(const Operator::ValueWith<Tensor>& value) {
  return std::get<Tensor>(value);
}
std::string_view word(const auto& value) { return maybe<std::string_view>(value).value_or(""); }
double real(const auto& value) { return std::get<double>(value); }
NormOptions norm(const Operator::Value& eps) { return {real(eps)}; }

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
                           norm(v[2]), launch, loc);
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
  };
}

std::vector<Operator> norms() {
  const std::vector<Operator::Parameter> of_backward{
      {"dy", kTensor}, {"x", kTensor}, {"weight", kTensor, kOptional}, {"eps", Real}};
  return {
      {"rms_norm",
       {{"x", kTensor}, {"weight", kTensor, kOptional}, {"eps", Real}},
       1,
       [](Values v, Launch launch, const Loc& loc) {
         rms_norm(tensor(v[0]), maybe<TensorView>(v[1]), norm(v[2]), launch, loc);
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
         layer_norm(tensor(v[0]), maybe<TensorView>(v[1]), maybe<TensorView>(v[2]), norm(v[3]),
                    launch, loc);
       },
       [](Known v) {
         return norm_reference(true, tensor(v[0]), maybe<Matrix>(v[1]), maybe<Matrix>(v[2]),
                               real(v[3]));
       },
       typical_layer_norm},
      {"rms_norm_backward", of_backward, 2,
       [](Values v, Launch launch, const Loc& loc) {
         rms_norm_backward(tensor(v[0]), tensor(v[1]), maybe<TensorView>(v[2]), norm(v[3]), launch,
                           loc);
       },
       [](Known v) {
         return norm_backward_reference(false, tensor(v[0]), tensor(v[1]), maybe<Matrix>(v[2]),
                                        real(v[3]));
       },
       typical_norm_backward},
      {"layer_norm_backward", of_backward, 3,
       [](Values v, Launch launch, const Loc& loc) {
         layer_norm_backward(tensor(v[0]), tensor(v[1]), maybe<TensorView>(v[2]), norm(v[3]),
                             launch, loc);
       },
       [](Known v) {
         return norm_backward_reference(true, tensor(v[0]), tensor(v[1]), maybe<Matrix>(v[2]),
                                        real(v[3]));
       },
       typical_norm_backward},
  };
}

std::vector<Operator> products() {
  return {
      {"matmul",
       {{"a", kTensor},
        {"b", kTensor},
        {"transpose_b", Flag},
        {"bias", kTensor, kOptional},
        {"activation", Word, kOptional},
        {"out_dtype", ElementType, kOptional},
        {"allow_tf32", Flag}},
       1,
       [](Values v, Launch launch, const Loc& loc) {
         matmul(tensor(v[0]), tensor(v[1]),
                {std::get<bool>(v[2]), maybe<TensorView>(v[3]), word(v[4]), maybe<Type>(v[5]),
                 std::get<bool>(v[6])},
                launch, loc);
       },
       [](Known v) {
         return matmul_reference(
             tensor(v[0]), tensor(v[1]), std::get<bool>(v[2]), std::get<bool>(v[6]),
             {maybe<Matrix>(v[3]), word(v[4]), maybe<Type>(v[5]).value_or(tensor(v[0]).type)});
       },
       typical_matmul},
      {"prepare_weight",
       {{"weight", kTensor}, {"format", Word}, {"scales", kTensor, kOptional}},
       2,
       [](Values v, Launch launch, const Loc& loc) {
         const MaybeTensor scales = maybe<TensorView>(v[2]);
         scales ? prepare_weight(QuantizedView{tensor(v[0]), *scales}, word(v[1]), launch, loc)
                : prepare_weight(tensor(v[0]), word(v[1]), launch, loc);
       },
       [](Known v) { return prepare_weight_reference(tensor(v[0]), maybe<Matrix>(v[2])); },
       typical_prepare_weight},
      {"linear",
       {{"x", kTensor},
        {"x_scales", kTensor, kOptional},
        {"weight", kTensor},
        {"weight_scales", kTensor},
        {"is_prepared", Flag},
        {"bias", kTensor, kOptional},
        {"activation", Word, kOptional},
        {"out_dtype", ElementType, kOptional},
        {"amax_floor", Real}},
       1,
       [](Values v, Launch launch, const Loc& loc) {
         Activations x(tensor(v[0]));
         x.scales = maybe<TensorView>(v[1]);
         linear(x, {tensor(v[2]), tensor(v[3])}, std::get<bool>(v[4]),
                {maybe<TensorView>(v[5]), word(v[6]), maybe<Type>(v[7]).value_or(bf16), real(v[8])},
                launch, loc);
       },
       [](Known v) {
         return linear_reference(
             tensor(v[0]), maybe<Matrix>(v[1]), tensor(v[2]), tensor(v[3]), real(v[8]),
             {maybe<Matrix>(v[5]), word(v[6]), maybe<Type>(v[7]).value_or(bf16)});
       },
       typical_linear},
  };
}

}  // namespace

const std::vector<Operator>& operators() {
  static const std::vector<Operator> table = [] {
    std::vector<Operator> all;
    for (const auto& family : {quantisers(), norms(), products()})
      all.insert(all.end(), family.begin(), family.end());
    return all;
  }();
  return table;
}

}  // namespace tilewright::ops
