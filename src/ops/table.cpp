#include "ops/table.h"

#include "ops/product/multiply.h"

namespace tilewright::ops {
namespace {

using Values = Operator::Values;
using Launch = const LaunchOptions&;
using enum Operator::Parameter::Kind;

constexpr bool kOptional = true;
constexpr auto kTensor = Operator::Parameter::Tensor;

template <class T>
std::optional<T> maybe(const Operator::Value& value) {
  const T* given = std::get_if<T>(&value);
  return given != nullptr ? std::optional(*given) : std::nullopt;
}

const TensorView& tensor(const Operator::Value& value) { return std::get<TensorView>(value); }
std::string_view word(const Operator::Value& value) {
  return maybe<std::string_view>(value).value_or("");
}
NormOptions norm(const Operator::Value& eps) { return {std::get<double>(eps)}; }

/// A quantiser's parameters end alike.
std::vector<Operator::Parameter> then_scheme(std::vector<Operator::Parameter> own) {
  own.insert(own.end(), {{"format", Word},
                         {"group", Integer, kOptional},
                         {"scale", Word, kOptional},
                         {"amax_floor", Real, kOptional}});
  return own;
}

std::string_view format_in(Values v) { return word(v.last(4)[0]); }

QuantizeOptions options_in(Values v) {
  return {maybe<int64_t>(v.last(3)[0]), word(v.last(2)[0]), maybe<double>(v.back())};
}

std::vector<Operator> quantisers() {
  return {
      {"quantize", then_scheme({{"x", kTensor}}), 2,
       [](Values v, Launch launch, const Loc& loc) {
         quantize(tensor(v[0]), format_in(v), options_in(v), launch, loc);
       }},
      {"quantize_in_place", then_scheme({{"x", UpdatedTensor}}), 0,
       [](Values v, Launch launch, const Loc& loc) {
         quantize_in_place(tensor(v[0]), format_in(v), options_in(v), launch, loc);
       }},
      {"rms_norm_quantize",
       then_scheme({{"x", kTensor}, {"weight", kTensor, kOptional}, {"eps", Real}}), 2,
       [](Values v, Launch launch, const Loc& loc) {
         rms_norm_quantize(tensor(v[0]), maybe<TensorView>(v[1]), format_in(v), options_in(v),
                           norm(v[2]), launch, loc);
       }},
      {"swiglu_quantize",
       then_scheme(
           {{"x", kTensor}, {"limit", Real, kOptional}, {"row_weights", kTensor, kOptional}}),
       2,
       [](Values v, Launch launch, const Loc& loc) {
         swiglu_quantize(tensor(v[0]), format_in(v), options_in(v),
                         {maybe<double>(v[1]), maybe<TensorView>(v[2])}, launch, loc);
       }},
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
       }},
      {"layer_norm",
       {{"x", kTensor},
        {"weight", kTensor, kOptional},
        {"bias", kTensor, kOptional},
        {"eps", Real}},
       1,
       [](Values v, Launch launch, const Loc& loc) {
         layer_norm(tensor(v[0]), maybe<TensorView>(v[1]), maybe<TensorView>(v[2]), norm(v[3]),
                    launch, loc);
       }},
      {"rms_norm_backward", of_backward, 2,
       [](Values v, Launch launch, const Loc& loc) {
         rms_norm_backward(tensor(v[0]), tensor(v[1]), maybe<TensorView>(v[2]), norm(v[3]), launch,
                           loc);
       }},
      {"layer_norm_backward", of_backward, 3,
       [](Values v, Launch launch, const Loc& loc) {
         layer_norm_backward(tensor(v[0]), tensor(v[1]), maybe<TensorView>(v[2]), norm(v[3]),
                             launch, loc);
       }},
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
       }},
      {"prepare_weight",
       {{"weight", kTensor}, {"format", Word}, {"scales", kTensor, kOptional}},
       2,
       [](Values v, Launch launch, const Loc& loc) {
         const MaybeTensor scales = maybe<TensorView>(v[2]);
         scales ? prepare_weight(QuantizedView{tensor(v[0]), *scales}, word(v[1]), launch, loc)
                : prepare_weight(tensor(v[0]), word(v[1]), launch, loc);
       }},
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
                {maybe<TensorView>(v[5]), word(v[6]), maybe<Type>(v[7]).value_or(bf16),
                 std::get<double>(v[8])},
                launch, loc);
       }},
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
