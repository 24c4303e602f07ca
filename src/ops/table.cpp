#include "ops/table.h"

#include "ops/attention/reference.h"
#include "ops/entries.h"
#include "ops/experts/reference.h"
#include "ops/gguf/reference.h"
#include "ops/norm/reference.h"
#include "ops/product/reference.h"
#include "ops/quantize/reference.h"
#include "ops/typical.h"

namespace tilewright::ops {
namespace {

using namespace entries;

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

constexpr size_t kOfWeight = 5;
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

/// The places of what both passes of attention start with, and of what follows in each.
enum : uint8_t {
  kCausal = 3,
  kWindow,
  kScale,
  kSoftcap,
  kSinks,
  kQueryStarts,
  kKeyStarts,
  kKeyLengths,
  kOfAttention
};
enum : uint8_t { kPageTable = kOfAttention, kDescales, kAttentionDtype = kDescales + 3, kSplits };
enum : uint8_t { kDOut = kOfAttention, kOut, kLse, kDLse };

Parameters of_attention() {
  return {{"q", kTensor},
          {"k", kTensor},
          {"v", kTensor},
          {"causal", Flag},
          {"window", Integer, kOptional},
          {"scale", Real, kOptional},
          {"softcap", Real, kOptional},
          {"sinks", kTensor, kOptional},
          {"query_starts", kTensor, kOptional},
          {"key_starts", kTensor, kOptional},
          {"key_lengths", kTensor, kOptional}};
}

/// All but the tensors.
AttentionOptions attention_options(auto v) {
  AttentionOptions options{std::get<bool>(v[kCausal]), maybe<int64_t>(v[kWindow]),
                           maybe<double>(v[kScale]), maybe<double>(v[kSoftcap])};
  if (v.size() > kSplits)
    options.out = maybe<Type>(v[kAttentionDtype]), options.splits = maybe<int64_t>(v[kSplits]);
  return options;
}

/// Both the options and what a reference knows have these fields.
template <class Tensor, class Holder>
Holder with_attention_tensors(Holder into, std::span<const Operator::ValueWith<Tensor>> v) {
  const std::array fields{&into.sinks,      &into.query_starts, &into.key_starts, &into.key_lengths,
                          &into.page_table, &into.q_descale,    &into.k_descale,  &into.v_descale};
  const size_t end = v.size() > kSplits ? kAttentionDtype : size_t{kOfAttention};
  for (size_t i = kSinks; i < end; ++i) *fields.at(i - kSinks) = maybe<Tensor>(v[i]);
  return into;
}

KnownAttention known_attention(Known v) {
  return with_attention_tensors<Matrix>(
      KnownAttention{tensor(v[0]), tensor(v[1]), tensor(v[2]), attention_options(v)}, v);
}

std::vector<Operator> attentions() {
  return {
      {"attention",
       joined({of_attention(),
               {{"page_table", kTensor, kOptional},
                {"q_descale", kTensor, kOptional},
                {"k_descale", kTensor, kOptional},
                {"v_descale", kTensor, kOptional},
                {"out_dtype", ElementType, kOptional},
                {"splits", Integer, kOptional}}}),
       2,
       [](Values v, Launch launch, const Loc& loc) {
         attention(tensor(v[0]), tensor(v[1]), tensor(v[2]),
                   with_attention_tensors<TensorView>(attention_options(v), v), launch, loc);
       },
       [](Known v) { return attention_reference(known_attention(v)); }, typical_attention},
      {"attention_backward",
       joined({of_attention(),
               {{"d_out", kTensor},
                {"out", kTensor},
                {"lse", kTensor},
                {"d_lse", kTensor, kOptional}}}),
       4,
       [](Values v, Launch launch, const Loc& loc) {
         attention_backward(tensor(v[kDOut]), tensor(v[0]), tensor(v[1]), tensor(v[2]),
                            tensor(v[kOut]), tensor(v[kLse]),
                            with_attention_tensors<TensorView>(attention_options(v), v),
                            maybe<TensorView>(v[kDLse]), launch, loc);
       },
       [](Known v) {
         return attention_backward_reference(
             known_attention(v),
             {tensor(v[kDOut]), tensor(v[kOut]), tensor(v[kLse]), maybe<Matrix>(v[kDLse])});
       },
       typical_attention_backward},
  };
}

}  // namespace

const std::vector<Operator>& operators() {
  static const std::vector<Operator> table = [] {
    std::vector<Operator> all;
    for (const auto& family :
         {quantisers(), norms(), products(), experts(), attentions(), latent_attentions(),
          selections(), hyper_connections(), engrams(), of_tokens()})
      all.insert(all.end(), family.begin(), family.end());
    return all;
  }();
  return table;
}

}  // namespace tilewright::ops
