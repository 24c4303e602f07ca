#include "ops/entries.h"

#include "ops/attention/reference.h"
#include "ops/typical.h"

namespace tilewright::ops::entries {
namespace {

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
    options.out_dtype = maybe<Type>(v[kAttentionDtype]),
    options.splits = maybe<int64_t>(v[kSplits]);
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

Calls typical_attention() {
  return typical_calls(
      {R"("q": "bf16[1,{m},32,128]", "k": "bf16[1,{m},8,128]", "v": "bf16[1,{m},8,128]", )"
       R"("causal": true)",
       R"("q": "e4m3[1,{m},32,128]", "k": "e4m3[1,{m},8,128]", "v": "e4m3[1,{m},8,128]", )"
       R"("causal": true)",
       R"("q": "bf16[16,1,32,128]", "k": "bf16[16,{m},8,128]", "v": "bf16[16,{m},8,128]")"});
}

/// The log-sum-exps are random, so a small scale must keep the weights finite.
Calls typical_attention_backward() {
  return typical_calls(
      {R"("q": "bf16[1,{m},8,128]", "k": "bf16[1,{m},8,128]", "v": "bf16[1,{m},8,128]", )"
       R"("d_out": "bf16[1,{m},8,128]", "out": "bf16[1,{m},8,128]", "lse": "f32[1,{m},8]", )"
       R"("causal": true, "scale": 0.005)"});
}

}  // namespace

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

}  // namespace tilewright::ops::entries
