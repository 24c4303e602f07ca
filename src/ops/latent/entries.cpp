#include "ops/entries.h"

#include <utility>

#include "ops/latent/reference.h"
#include "ops/typical.h"

namespace tilewright::ops::entries {
namespace {

Calls typical_latent_attention() {
  return typical_calls({R"("q": "bf16[16,1,16,576]", "kv": "bf16[16,{m},576]")",
                        R"("q": "bf16[16,2,128,576]", "kv": "bf16[16,{m},576]", "causal": true)",
                        R"("q": "e4m3[16,1,16,576]", "kv": "e4m3[16,{m},576]")"});
}

Calls typical_sparse_attention() {
  return typical_calls({R"("q": "bf16[1,{m},128,576]", "kv": "bf16[1,8192,576]",
                  "indices": "int32[1,{m},2048] below 8192")",
                        R"("q": "bf16[1,{m},64,512]", "kv": "bf16[1,8192,512]",
                  "indices": "int32[1,{m},640] below 8192", "sinks": "fp32[64]")"},
                       kUsualRows, std::span(kUsualTokens).first(5));
}

Calls typical_sparse_attention_backward() {
  return typical_calls({R"("q": "bf16[1,{m},64,512]", "kv": "bf16[1,32768,512]", "scale": 0.002,
                  "indices": "int32[1,{m},640] below 32768", "d_out": "bf16[1,{m},64,512]",
                  "out": "bf16[1,{m},64,512]", "lse": "f32[1,{m},64]")"},
                       kUsualRows, std::span(kUsualTokens).first(4));
}

/// Small bytes are finite, whatever type they belong to.
Calls typical_sparse_decode() {
  return typical_calls({R"("q": "bf16[{m},2,128,576]", "cache": "uint8[4096,64,656] below 64",
                  "indices": "int32[{m},2,2048] below 262144")",
                        R"("q": "bf16[{m},2,64,512]", "cache": "uint8[4096,64,584] below 64",
                  "indices": "int32[{m},2,640] below 262144")"},
                       kUsualRows, std::span(kUsualTokens).first(3));
}

/// The places of what all start with, and of what follows in each.
enum : uint8_t { kQ, kKv, kIndices, kScale, kSinks, kLengths, kOfAll };
enum : uint8_t { kValueDim = kOfAll, kSplitKeys, kOfForward };
enum : uint8_t { kCausal = kOfForward, kQDescale, kKvDescale };
enum : uint8_t { kExtraCache = kOfForward, kExtraIndices, kExtraLengths };
enum : uint8_t { kDOut = kOfAll, kOut, kBackwardCausal, kLse, kDLse };

Parameters of_all(std::string_view kv, Operator::Parameter indices, std::string_view lengths) {
  return {{"q", kTensor},
          {kv, kTensor},
          indices,
          {"scale", Real, kOptional},
          {"sinks", kTensor, kOptional},
          {lengths, kTensor, kOptional}};
}

Parameters of_forward() {
  return {{"value_dim", Integer, kOptional}, {"split_keys", Flag, kOptional}};
}
Parameters of_sparse(std::string_view kv) { return of_all(kv, {"indices", kTensor}, "lengths"); }

int64_t value_dim(auto v) { return maybe<int64_t>(v[kValueDim]).value_or(512); }
MaybeTensor given(const Operator::Value& value) { return maybe<TensorView>(value); }

SparseOptions sparse_options(Values v, const Operator::Value& causal) {
  return {std::get<bool>(causal), maybe<double>(v[kScale]), given(v[kSinks]), given(v[kLengths])};
}

KnownLatent known(Known v, int64_t value_dim, bool is_causal) {
  return {tensor(v[kQ]),
          {{tensor(v[kKv]), maybe<Matrix>(v[kIndices]), maybe<Matrix>(v[kLengths])}},
          value_dim,
          is_causal,
          maybe<double>(v[kScale]),
          maybe<Matrix>(v[kSinks])};
}

Operator dense() {
  return {"latent_attention",
          joined({of_all("kv", {"page_table", kTensor, kOptional}, "key_lengths"),
                  of_forward(),
                  {{"causal", Flag},
                   {"q_descale", kTensor, kOptional},
                   {"kv_descale", kTensor, kOptional}}}),
          2,
          [](Values v, Launch launch, const Loc& loc) {
            latent_attention(
                tensor(v[kQ]), tensor(v[kKv]), value_dim(v),
                {std::get<bool>(v[kCausal]), maybe<double>(v[kScale]), given(v[kSinks]),
                 given(v[kLengths]), given(v[kIndices]), given(v[kQDescale]), given(v[kKvDescale]),
                 maybe<bool>(v[kSplitKeys])},
                launch, loc);
          },
          [](Known v) {
            KnownLatent all = known(v, value_dim(v), std::get<bool>(v[kCausal]));
            all.page_table = std::exchange(all.sources[0].indices, {});
            all.q_descale = maybe<Matrix>(v[kQDescale]);
            all.kv_descale = maybe<Matrix>(v[kKvDescale]);
            return latent_reference(all);
          },
          typical_latent_attention};
}

Operator sparse() {
  return {
      "sparse_attention",
      joined({of_sparse("kv"), of_forward(), {{"causal", Flag}}}),
      2,
      [](Values v, Launch launch, const Loc& loc) {
        SparseOptions options = sparse_options(v, v[kCausal]);
        options.split_keys = maybe<bool>(v[kSplitKeys]);
        sparse_attention(tensor(v[kQ]), tensor(v[kKv]), tensor(v[kIndices]), value_dim(v), options,
                         launch, loc);
      },
      [](Known v) { return latent_reference(known(v, value_dim(v), std::get<bool>(v[kCausal]))); },
      typical_sparse_attention};
}

Operator backward() {
  return {"sparse_attention_backward",
          joined({of_sparse("kv"),
                  {{"d_out", kTensor},
                   {"out", kTensor},
                   {"causal", Flag},
                   {"lse", kTensor},
                   {"d_lse", kTensor, kOptional}}}),
          3,
          [](Values v, Launch launch, const Loc& loc) {
            sparse_attention_backward(tensor(v[kDOut]), tensor(v[kQ]), tensor(v[kKv]),
                                      tensor(v[kIndices]), tensor(v[kOut]), tensor(v[kLse]),
                                      sparse_options(v, v[kBackwardCausal]), given(v[kDLse]),
                                      launch, loc);
          },
          [](Known v) {
            return sparse_backward_reference(
                known(v, tensor(v[kOut]).columns(), std::get<bool>(v[kBackwardCausal])),
                {tensor(v[kDOut]), tensor(v[kOut]), tensor(v[kLse]), maybe<Matrix>(v[kDLse])});
          },
          typical_sparse_attention_backward};
}

Operator decode() {
  return {"sparse_decode",
          joined({of_sparse("cache"),
                  of_forward(),
                  {{"extra_cache", kTensor, kOptional},
                   {"extra_indices", kTensor, kOptional},
                   {"extra_lengths", kTensor, kOptional}}}),
          2,
          [](Values v, Launch launch, const Loc& loc) {
            sparse_decode(tensor(v[kQ]), tensor(v[kKv]), tensor(v[kIndices]), value_dim(v),
                          {maybe<double>(v[kScale]), given(v[kSinks]), given(v[kLengths]),
                           maybe<bool>(v[kSplitKeys]), given(v[kExtraCache]),
                           given(v[kExtraIndices]), given(v[kExtraLengths])},
                          launch, loc);
          },
          [](Known v) {
            KnownLatent all = known(v, value_dim(v), false);
            all.is_pooled = true;
            const MaybeMatrix indices = maybe<Matrix>(v[kExtraIndices]);
            if (const MaybeMatrix extra = maybe<Matrix>(v[kExtraCache]); extra && indices)
              all.sources.push_back({*extra, indices, maybe<Matrix>(v[kExtraLengths])});
            return latent_reference(all);
          },
          typical_sparse_decode};
}

}  // namespace

std::vector<Operator> latent_attentions() { return {dense(), sparse(), backward(), decode()}; }

}  // namespace tilewright::ops::entries
