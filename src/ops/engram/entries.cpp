#include "ops/entries.h"

#include "ops/engram/reference.h"
#include "ops/typical.h"

namespace tilewright::ops {
namespace {

using namespace entries;

// A backward pass has `dy` after the parameters of its forward pass.

Parameters of_gate() {
  return {{"x", kTensor},
          {"k", kTensor},
          {"v", kTensor},
          {"x_weight", kTensor},
          {"k_weight", kTensor},
          {"eps", Real, kOptional},
          {"floor", Real, kOptional}};
}

EngramGateOptions gate_options(auto v) {
  const EngramGateOptions usual;
  return {maybe<double>(v[5]).value_or(usual.eps), maybe<double>(v[6]).value_or(usual.floor)};
}

KnownGate known_gate(Known v) {
  return {tensor(v[0]), tensor(v[1]), tensor(v[2]), tensor(v[3]), tensor(v[4]), gate_options(v)};
}

/// Where the convolution's own parameters start: over sequences, and in decoding.
enum : uint8_t { kAfterValues = 3, kAfterProjections = 5 };

Parameters of_conv() {
  return {{"gate_weight", kTensor},
          {"value_weight", kTensor},
          {"taps", kTensor},
          {"dilation", Integer, kOptional},
          {"eps", Real, kOptional}};
}

EngramConvParameters conv_parameters(Values v) {
  return {tensor(v[0]), tensor(v[1]), tensor(v[2])};
}

EngramConvOptions conv_options(auto v) {
  const EngramConvOptions usual;
  return {maybe<int64_t>(v[3]).value_or(usual.dilation), maybe<double>(v[4]).value_or(usual.eps)};
}

KnownConv known_conv(Known all, size_t first) {
  const Known v = all.subspan(first);
  return {tensor(all[0]), tensor(v[0]), tensor(v[1]), tensor(v[2]), conv_options(v)};
}

const std::string kGateCall =
    R"("x": "bf16[{m},4,4096]", "k": "bf16[{m},4,4096]", "v": "bf16[{m},4096]", )"
    R"("x_weight": "bf16[4,4096]", "k_weight": "bf16[4,4096]")";
const std::string kTapsCall =
    R"("gate_weight": "bf16[1024]", "value_weight": "bf16[1024]", "taps": "bf16[4,1024]", )";
const std::string kConvCall =
    kTapsCall + R"("x": "bf16[1,{m},1024]", "k": "bf16[1,{m},1024]", "v": "bf16[1,{m},1024]")";

std::vector<Operator> gates() {
  return {
      {"engram_gate", of_gate(), 1,
       [](Values v, Launch launch, const Loc& loc) {
         engram_gate(tensor(v[0]), tensor(v[1]), tensor(v[2]), tensor(v[3]), tensor(v[4]),
                     gate_options(v), launch, loc);
       },
       [](Known v) { return gate_reference(known_gate(v)); },
       [] { return for_serving(kGateCall); }},
      {"engram_gate_backward", joined({of_gate(), {{"dy", kTensor}}}), 5,
       [](Values v, Launch launch, const Loc& loc) {
         engram_gate_backward(tensor(v.back()), tensor(v[0]), tensor(v[1]), tensor(v[2]),
                              tensor(v[3]), tensor(v[4]), gate_options(v), launch, loc);
       },
       [](Known v) { return gate_backward_reference(known_gate(v), tensor(v.back())); },
       [] { return for_training(kGateCall + R"(, "dy": "bf16[{m},4,4096]")"); }},
  };
}

std::vector<Operator> convolutions() {
  const Parameters forward = joined({{{"x", kTensor}, {"k", kTensor}, {"v", kTensor}}, of_conv()});
  return {
      {"engram_conv", forward, 1,
       [](Values v, Launch launch, const Loc& loc) {
         const Values own = v.subspan(kAfterValues);
         engram_conv(tensor(v[0]), tensor(v[1]), tensor(v[2]), conv_parameters(own),
                     conv_options(own), launch, loc);
       },
       [](Known v) {
         return conv_reference(known_conv(v, kAfterValues), tensor(v[1]), tensor(v[2]));
       },
       [] { return for_serving(kConvCall); }},
      {"engram_conv_backward", joined({forward, {{"dy", kTensor}}}), 6,
       [](Values v, Launch launch, const Loc& loc) {
         const Values own = v.subspan(kAfterValues);
         engram_conv_backward(tensor(v.back()), tensor(v[0]), tensor(v[1]), tensor(v[2]),
                              conv_parameters(own), conv_options(own), launch, loc);
       },
       [](Known v) {
         return conv_backward_reference(known_conv(v, kAfterValues), tensor(v[1]), tensor(v[2]),
                                        tensor(v.back()));
       },
       [] { return for_training(kConvCall + R"(, "dy": "bf16[1,{m},1024]")"); }},
      {"engram_decode",
       joined({{{"x", kTensor},
                {"embedding", kTensor},
                {"state", kTensor},
                {"k_projection", kTensor},
                {"v_projection", kTensor}},
               of_conv()}),
       2,
       [](Values v, Launch launch, const Loc& loc) {
         const Values own = v.subspan(kAfterProjections);
         engram_decode(tensor(v[0]), tensor(v[1]), tensor(v[2]), tensor(v[3]), tensor(v[4]),
                       conv_parameters(own), conv_options(own), launch, loc);
       },
       [](Known v) {
         return decode_reference(known_conv(v, kAfterProjections), tensor(v[1]), tensor(v[2]),
                                 tensor(v[3]), tensor(v[4]));
       },
       [] {
         return for_serving(kTapsCall +
                            R"("x": "bf16[{m},1024]", "embedding": "bf16[{m},512]", )"
                            R"("k_projection": "bf16[512,1024]", "dilation": 3, )"
                            R"("v_projection": "bf16[512,1024]", "state": "bf16[{m},9,1024]")");
       }},
  };
}

}  // namespace

std::vector<Operator> entries::engrams() {
  std::vector<Operator> all = gates();
  std::ranges::copy(convolutions(), std::back_inserter(all));
  return all;
}

}  // namespace tilewright::ops
