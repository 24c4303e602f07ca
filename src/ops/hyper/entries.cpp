#include "ops/entries.h"

#include "ops/hyper/reference.h"
#include "ops/typical.h"

namespace tilewright::ops {
namespace {

using namespace entries;

// The runs of parameters that several operators have. Each reader takes values from its run on.

Parameters of_split() {
  return {{"scale", kTensor},
          {"base", kTensor},
          {"iterations", Integer, kOptional},
          {"eps", Real, kOptional},
          {"post_factor", Real, kOptional}};
}

SinkhornOptions sinkhorn_options(auto v) {
  const SinkhornOptions usual;
  return {maybe<int64_t>(v[2]).value_or(usual.iterations), maybe<double>(v[3]).value_or(usual.eps),
          maybe<double>(v[4]).value_or(usual.post_factor)};
}

KnownSplit known_split(Known v) { return {tensor(v[0]), tensor(v[1]), sinkhorn_options(v)}; }

/// These come last.
Parameters of_mixing_gradients() {
  return {{"d_pre", kTensor, kOptional},
          {"d_post", kTensor, kOptional},
          {"d_comb", kTensor, kOptional}};
}

template <class Gradients, class Tensor>
Gradients mixing_gradients(std::span<const Operator::ValueWith<Tensor>> all) {
  const auto v = all.last(3);
  return {maybe<Tensor>(v[0]), maybe<Tensor>(v[1]), maybe<Tensor>(v[2])};
}

enum : uint8_t { kSplit = 2, kNormEps = 7, kMixes, kDy, kDMixes };

Parameters of_pre() {
  return joined(
      {{{"x", kTensor}, {"weight", kTensor}}, of_split(), {{"norm_eps", Real, kOptional}}});
}

MhcParameters mhc_parameters(Values v) { return {tensor(v[1]), tensor(v[2]), tensor(v[3])}; }
NormOptions norm_options(auto v) {
  return {maybe<double>(v[kNormEps]).value_or(NormOptions().eps)};
}
KnownPre known_pre(Known v) {
  return {tensor(v[0]), tensor(v[1]), known_split(v.subspan(kSplit)), norm_options(v).eps};
}

Parameters of_post() {
  return {{"f", kTensor}, {"x", kTensor}, {"post", kTensor}, {"comb", kTensor}};
}

KnownPost known_post(Known v) { return {tensor(v[0]), tensor(v[1]), tensor(v[2]), tensor(v[3])}; }

const std::string kSplitCall = R"("scale": "fp32[3] scales", "base": "fp32[24]", )";
const std::string kMixesCall = R"("mixes": "fp32[{m},24]")";
const std::string kPreCall = kSplitCall + R"("x": "bf16[{m},4,7168]", "weight": "fp32[24,28672]")";
const std::string kPostCall = R"("f": "bf16[{m},7168]", "x": "bf16[{m},4,7168]", )"
                              R"("post": "fp32[{m},4]", "comb": "fp32[{m},4,4]")";
const std::string kGradientsCall = R"(, "d_post": "fp32[{m},4]", "d_comb": "fp32[{m},4,4]")";

std::vector<Operator> splits() {
  const Parameters forward = joined({{{"mixes", kTensor}}, of_split()});
  return {
      {"hc_split_sinkhorn", forward, 3,
       [](Values v, Launch launch, const Loc& loc) {
         hc_split_sinkhorn(tensor(v[0]), tensor(v[1]), tensor(v[2]), sinkhorn_options(v.subspan(1)),
                           launch, loc);
       },
       [](Known v) { return split_reference(tensor(v[0]), known_split(v.subspan(1))); },
       [] { return for_serving(kSplitCall + kMixesCall); }},
      {"hc_split_sinkhorn_backward", joined({forward, of_mixing_gradients()}), 3,
       [](Values v, Launch launch, const Loc& loc) {
         hc_split_sinkhorn_backward(mixing_gradients<MixingGradientsView>(v), tensor(v[0]),
                                    tensor(v[1]), tensor(v[2]), sinkhorn_options(v.subspan(1)),
                                    launch, loc);
       },
       [](Known v) {
         return split_backward_reference(mixing_gradients<KnownMixingGradients>(v), tensor(v[0]),
                                         known_split(v.subspan(1)));
       },
       [] {
         return for_training(kSplitCall + kMixesCall + kGradientsCall +
                             R"(, "d_pre": "fp32[{m},4]")");
       }},
  };
}

std::vector<Operator> before_layers() {
  return {
      {"mhc_pre", of_pre(), 5,
       [](Values v, Launch launch, const Loc& loc) {
         mhc_pre(tensor(v[0]), mhc_parameters(v), sinkhorn_options(v.subspan(kSplit)),
                 norm_options(v), launch, loc);
       },
       [](Known v) { return pre_reference(known_pre(v)); }, [] { return for_serving(kPreCall); }},
      {"mhc_pre_backward",
       joined({of_pre(),
               {{"mixes", kTensor}, {"dy", kTensor}, {"d_mixes", kTensor, kOptional}},
               of_mixing_gradients()}),
       4,
       [](Values v, Launch launch, const Loc& loc) {
         mhc_pre_backward({tensor(v[kDy]), mixing_gradients<MixingGradientsView>(v),
                           maybe<TensorView>(v[kDMixes])},
                          tensor(v[0]), mhc_parameters(v), tensor(v[kMixes]),
                          sinkhorn_options(v.subspan(kSplit)), norm_options(v), launch, loc);
       },
       [](Known v) {
         return pre_backward_reference(known_pre(v), tensor(v[kMixes]), tensor(v[kDy]),
                                       mixing_gradients<KnownMixingGradients>(v),
                                       maybe<Matrix>(v[kDMixes]));
       },
       [] {
         return for_training(kPreCall + kGradientsCall + R"(, "dy": "bf16[{m},7168]", )" +
                             kMixesCall);
       }},
  };
}

std::vector<Operator> after_layers() {
  return {
      {"mhc_post", of_post(), 1,
       [](Values v, Launch launch, const Loc& loc) {
         mhc_post(tensor(v[0]), tensor(v[1]), tensor(v[2]), tensor(v[3]), launch, loc);
       },
       [](Known v) { return post_reference(known_post(v)); },
       [] { return for_serving(kPostCall); }},
      {"mhc_post_backward", joined({of_post(), {{"d_out", kTensor}}}), 4,
       [](Values v, Launch launch, const Loc& loc) {
         mhc_post_backward(tensor(v[4]), tensor(v[0]), tensor(v[1]), tensor(v[2]), tensor(v[3]),
                           launch, loc);
       },
       [](Known v) { return post_backward_reference(known_post(v), tensor(v[4])); },
       [] { return for_training(kPostCall + R"(, "d_out": "bf16[{m},4,7168]")"); }},
  };
}

}  // namespace

std::vector<Operator> entries::hyper_connections() {
  std::vector<Operator> all;
  for (const auto& some : {splits(), before_layers(), after_layers()})
    all.insert(all.end(), some.begin(), some.end());
  return all;
}

}  // namespace tilewright::ops
