#include "ops/entries.h"

#include "ops/selection/reference.h"
#include "support/check.h"

namespace tilewright::ops::entries {
namespace {

Activations scaled(Values v) {
  Activations x(tensor(v[0]));
  x.scales = maybe<TensorView>(v[1]);
  return x;
}

KeyBounds bounds(Values v) { return {maybe<TensorView>(v[0]), maybe<TensorView>(v[1])}; }
KnownBounds bounds(Known v) { return {maybe<Matrix>(v[0]), maybe<Matrix>(v[1])}; }

Parameters of_bounds() { return {{"starts", kTensor, kOptional}, {"ends", kTensor, kOptional}}; }

std::vector<std::string> typical_index_scores() {
  std::vector<std::string> calls;
  for (const int keys : {8192, 32768}) {
    for (const int queries : {128, 4096}) {
      calls.push_back(format(R"({{"q": "e4m3[{0},64,128]", "weights": "fp32[{0},64]", )"
                             R"("k": "e4m3[{1},128]", "k_scales": "fp32[{1}] scales"}})",
                             queries, keys));
    }
    for (const int batch : {1, 64}) {
      calls.push_back(format(R"({{"q": "e4m3[{0},1,64,128]", "weights": "fp32[{0},1,64]", )"
                             R"("k": "e4m3[{2},64,128]", "k_scales": "fp32[{2},64] scales", )"
                             R"("page_table": "int32[{0},{1}] below {2}"}})",
                             batch, keys / 64, batch * keys / 64));
    }
  }
  return calls;
}

std::vector<std::string> typical_top_k() {
  std::vector<std::string> calls;
  for (const int keys : {8192, 32768, 131072}) {
    for (const int queries : {1, 64, 4096})
      calls.push_back(format(R"({{"scores": "fp32[{},{}]", "k": 2048}})", queries, keys));
  }
  return calls;
}

}  // namespace

std::vector<Operator> selections() {
  return {
      {"index_scores",
       joined({{{"q", kTensor},
                {"q_scales", kTensor, kOptional},
                {"k", kTensor},
                {"k_scales", kTensor, kOptional},
                {"weights", kTensor}},
               of_bounds(),
               {{"page_table", kTensor, kOptional}}}),
       1,
       [](Values v, Launch launch, const Loc& loc) {
         index_scores(scaled(v), scaled(v.subspan(2)), tensor(v[4]),
                      {bounds(v.subspan(5)), maybe<TensorView>(v[7])}, launch, loc);
       },
       [](Known v) {
         return index_scores_reference({tensor(v[0]), maybe<Matrix>(v[1]), tensor(v[2]),
                                        maybe<Matrix>(v[3]), tensor(v[4]), bounds(v.subspan(5)),
                                        maybe<Matrix>(v[7])});
       },
       typical_index_scores},
      {"top_k", joined({{{"scores", kTensor}, {"k", Integer}}, of_bounds()}), 1,
       [](Values v, Launch launch, const Loc& loc) {
         top_k(tensor(v[0]), std::get<int64_t>(v[1]), bounds(v.subspan(2)), launch, loc);
       },
       [](Known v) {
         return top_k_reference(tensor(v[0]), std::get<int64_t>(v[1]), bounds(v.subspan(2)));
       },
       typical_top_k},
  };
}

}  // namespace tilewright::ops::entries
