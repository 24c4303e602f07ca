#include "ops/entries.h"

#include "ops/gguf/reference.h"
#include "ops/product/reference.h"
#include "ops/typical.h"

namespace tilewright::ops::entries {
namespace {

constexpr size_t kOfActivations = 3;

Parameters of_weight() {
  return operand({"weight", "weight_scales", "weight_extra", "weight_format", "weight_columns"});
}

/// The places of what `linear` and `grouped_linear` start with, and of what follows in each.
enum : uint8_t { kOutDtype = kOfActivations + kOfWeight, kXFormat, kAmaxFloor, kOfLinear };
enum : uint8_t { kBias = kOfLinear, kActivation };
enum : uint8_t { kCounts = kOfLinear, kRowExperts, kExpectedRows };

Parameters of_linear() {
  return joined({operand({"x", "x_scales", "x_extra"}),
                 of_weight(),
                 {{"out_dtype", ElementType, kOptional},
                  {"x_format", Word, kOptional},
                  {"amax_floor", Real, kOptional}}});
}

Activations activations(Values v) {
  Activations x(tensor(v[0]));
  x.scales = maybe<TensorView>(v[1]), x.extra = maybe<TensorView>(v[2]);
  return x;
}

KnownOperand activations(Known v) {
  return {tensor(v[0]), maybe<Matrix>(v[1]), maybe<Matrix>(v[2])};
}

Multiplier multiplier(Known v) {
  return {weight(v.subspan(kOfActivations)), tensor(v[0]).type, word(v[kXFormat]),
          maybe<double>(v[kAmaxFloor])};
}

Type linear_result(Known v) {
  return maybe<Type>(v[kOutDtype]).value_or(tensor(v[0]).type == f16 ? f16 : bf16);
}

/// Frameworks have no type for pairs of `i4`, so `in_dtype` says that bytes are those.
TensorView as_operand(const Operator::Value& value, std::optional<Type> in, const Loc& loc) {
  TensorView view = tensor(value);
  if (in == i4 && (view.type == u8 || view.type == i8)) view.type = i4.with_lanes(2);
  if (in && in != view.type.scalar()) {
    Checker("matmul", loc)
        .refuse("`in_dtype` is " + in->name() + ", but an operand is " + view.type.name());
  }
  return view;
}

Calls typical_matmul() {
  return typical_calls({R"("a": "bf16[{m},{k}]", "b": "bf16[{n},{k}]", "transpose_b": true)",
                        R"("a": "int8[{m},{k}]", "b": "int8[{n},{k}]", "transpose_b": true)"},
                       kUsualWeights);
}

Calls typical_prepare_weight() {
  return typical_calls({R"("weight": "bf16[{n},{k}]", "format": "fp8_block")",
                        R"("weight": "bf16[{n},{k}]", "format": "int4")"},
                       kUsualWeights, std::span(kUsualTokens).first(1));
}

Calls typical_linear() {
  return typical_calls(
      {R"("x": "bf16[{m},{k}]", "weight": "e4m3[{n},{k}]", "weight_format": "fp8_block",
                  "weight_scales": "fp32[{gn},{gk}] powers")",
       R"("x": "bf16[{m},{k}]", "weight": "int32[{n},{wk}]", "weight_format": "int4",
                  "weight_columns": {k}, "weight_scales": "bf16[{gk},{n}] scales",
                  "weight_extra": "int8[{gk},{n}] below 8")"},
      kUsualWeights);
}

Calls typical_grouped_linear() {
  return typical_calls(
      {R"("x": "bf16[{slots},{k}]", "weight": "e4m3[8,{n},{k}]", "weight_format": "fp8_block",
                  "weight_scales": "fp32[8,{gn},{gk}] powers", "counts": "int32[8] exactly {m}")"},
      std::span(kUsualWeights).first(2), std::span(kUsualTokens).first(5));
}

}  // namespace

std::vector<Operator> products() {
  return {
      {"matmul",
       {{"a", kTensor},
        {"b", kTensor},
        {"transpose_b", Flag},
        {"bias", kTensor, kOptional},
        {"activation", Word, kOptional},
        {"out_dtype", ElementType, kOptional},
        {"allow_tf32", Flag},
        {"in_dtype", ElementType, kOptional}},
       1,
       [](Values v, Launch launch, const Loc& loc) {
         matmul(as_operand(v[0], maybe<Type>(v[7]), loc), as_operand(v[1], maybe<Type>(v[7]), loc),
                {std::get<bool>(v[2]), maybe<TensorView>(v[3]), word(v[4]), maybe<Type>(v[5]),
                 std::get<bool>(v[6])},
                launch, loc);
       },
       [](Known v) {
         const Type type = tensor(v[0]).type;
         return matmul_reference(tensor(v[0]), tensor(v[1]), std::get<bool>(v[2]),
                                 std::get<bool>(v[6]), maybe<Type>(v[7]) == i4,
                                 {maybe<Matrix>(v[3]), word(v[4]),
                                  maybe<Type>(v[5]).value_or(type.is_integer() ? i32 : type)});
       },
       typical_matmul},
      {"prepare_weight", joined({of_weight(), {{"format", Word}, {"group", Integer, kOptional}}}),
       3,
       [](Values v, Launch launch, const Loc& loc) {
         prepare_weight(weight(v), word(v[5]), {maybe<int64_t>(v[6])}, launch, loc);
       },
       [](Known v) {
         if (auto panels = panels_reference(weight(v), word(v[5]))) return *panels;
         return prepare_weight_reference(weight(v), word(v[5]), maybe<int64_t>(v[6]));
       },
       typical_prepare_weight},
      {"linear",
       joined({of_linear(), {{"bias", kTensor, kOptional}, {"activation", Word, kOptional}}}), 1,
       [](Values v, Launch launch, const Loc& loc) {
         linear(activations(v), weight(v.subspan(kOfActivations)),
                {maybe<TensorView>(v[kBias]), word(v[kActivation]), maybe<Type>(v[kOutDtype]),
                 word(v[kXFormat]), maybe<double>(v[kAmaxFloor])},
                launch, loc);
       },
       [](Known v) {
         const Epilogue epilogue{maybe<Matrix>(v[kBias]), word(v[kActivation]), linear_result(v)};
         const KnownOperand w = weight(v.subspan(kOfActivations));
         if (auto blocks = linear_of_blocks_reference(tensor(v[0]), w, epilogue)) return *blocks;
         if (w.scales || tensor(v[0]).type != f32)
           return linear_reference(activations(v), multiplier(v), epilogue);
         return rounding_linear_reference(tensor(v[0]), w.values, epilogue);
       },
       typical_linear},
      {"grouped_linear",
       joined({of_linear(),
               {{"counts", kTensor, kOptional},
                {"row_experts", kTensor, kOptional},
                {"expected_rows", Integer, kOptional}}}),
       1,
       [](Values v, Launch launch, const Loc& loc) {
         grouped_linear(activations(v), weight(v.subspan(kOfActivations)),
                        {maybe<TensorView>(v[kCounts]), maybe<TensorView>(v[kRowExperts]),
                         maybe<int64_t>(v[kExpectedRows]), maybe<Type>(v[kOutDtype]),
                         word(v[kXFormat]), maybe<double>(v[kAmaxFloor])},
                        launch, loc);
       },
       [](Known v) {
         return grouped_reference(activations(v), multiplier(v), tensor(v[kOfActivations]).shape[0],
                                  maybe<Matrix>(v[kCounts]), maybe<Matrix>(v[kRowExperts]),
                                  linear_result(v));
       },
       typical_grouped_linear},
  };
}

}  // namespace tilewright::ops::entries
