#include "ops/entries.h"

#include "ops/tokens/reference.h"
#include "ops/typical.h"
#include "support/check.h"

namespace tilewright::ops::entries {
namespace {

SampleOptions sample_options(auto v) {
  return {maybe<double>(v[2]).value_or(1), maybe<int64_t>(v[3]), maybe<double>(v[4]).value_or(1)};
}

std::vector<std::string> typical_embedding() {
  return for_serving(R"("tokens": "int32[{m}] below 32000", "table": "bf16[32000,{k}]")");
}

std::vector<std::string> typical_rope() {
  return for_serving(R"("x": "bf16[{m},32,128]", "positions": "int32[{m}] below 131072", )"
                     R"("frequencies": "fp32[64] scales")");
}

std::vector<std::string> typical_write_cache() {
  return for_serving(R"("cache": "bf16[2048,16,8,128]", "slots": "int32[{m}] below 32768", )"
                     R"("x": "bf16[{m},8,128]")");
}

std::vector<std::string> typical_sample() {
  std::vector<std::string> calls;
  for (const char* options :
       {R"("temperature": 0)", R"("top_k": 40, "top_p": 0.9)", R"("top_p": 0.9)"}) {
    for (const int rows : {1, 128}) {
      calls.push_back(
          format(R"({{"logits": "fp32[{0},128256]", "draws": "fp32[{0}]", {1}}})", rows, options));
    }
  }
  return calls;
}

}  // namespace

std::vector<Operator> of_tokens() {
  return {
      {"embedding",
       joined({{{"tokens", kTensor}},
               operand({"table", "table_scales", "table_extra", "table_format", "table_columns"}),
               {{"out_dtype", ElementType, kOptional}}}),
       1,
       [](Values v, Launch launch, const Loc& loc) {
         embedding(tensor(v[0]), weight(v.subspan(1)), {maybe<Type>(v.back())}, launch, loc);
       },
       [](Known v) {
         return embedding_reference(tensor(v[0]), weight(v.subspan(1)), maybe<Type>(v.back()));
       },
       typical_embedding},
      {"rope",
       {{"x", kTensor}, {"positions", kTensor}, {"frequencies", kTensor}, {"interleaved", Flag}},
       1,
       [](Values v, Launch launch, const Loc& loc) {
         rope(tensor(v[0]), tensor(v[1]), tensor(v[2]), {std::get<bool>(v[3])}, launch, loc);
       },
       [](Known v) {
         return rope_reference(tensor(v[0]), tensor(v[1]), tensor(v[2]), std::get<bool>(v[3]));
       },
       typical_rope},
      {"write_cache",
       {{"cache", UpdatedTensor}, {"slots", kTensor}, {"x", kTensor}},
       0,
       [](Values v, Launch launch, const Loc& loc) {
         write_cache(tensor(v[0]), tensor(v[1]), tensor(v[2]), launch, loc);
       },
       [](Known v) { return write_cache_reference(tensor(v[0]), tensor(v[1]), tensor(v[2])); },
       typical_write_cache},
      {"sample",
       {{"logits", kTensor},
        {"draws", kTensor, kOptional},
        {"temperature", Real, kOptional},
        {"top_k", Integer, kOptional},
        {"top_p", Real, kOptional}},
       1,
       [](Values v, Launch launch, const Loc& loc) {
         sample(tensor(v[0]), maybe<TensorView>(v[1]), sample_options(v), launch, loc);
       },
       [](Known v) {
         return sample_reference(tensor(v[0]), maybe<Matrix>(v[1]), sample_options(v));
       },
       typical_sample},
  };
}

}  // namespace tilewright::ops::entries
