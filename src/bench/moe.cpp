// One rank's part of a layer of experts. It sees every token, and works on the slots that name one
// of its own experts, which are the first.
#include <map>

#include "bench/case_types.h"
#include "support/integers.h"

namespace tilewright::bench {
namespace {

using ops::Format;

std::optional<Format> format_of(const std::string& dtype) {
  static const std::map<std::string, Format> kFormats{
      {"fp8", Format::Fp8Block}, {"int8", Format::Int8},   {"int4", Format::Int4},
      {"fp4", Format::Mxfp4},    {"mxfp4", Format::Mxfp4}, {"nvfp4", Format::Nvfp4}};
  const auto found = kFormats.find(dtype);
  return found == kFormats.end() ? std::nullopt : std::optional(found->second);
}

int64_t share_of(Fields& args, int64_t whole, const std::string& ranks) {
  const int64_t count = args.positive(ranks, 1);
  if (whole % count == 0) return whole / count;
  throw Refusal{
      "invalid_dimensions",
      format("`intermediate` is {}, which {} ranks of `{}` cannot share", whole, count, ranks)};
}

struct Layer {
  int64_t tokens, hidden;
  std::string activations, weights;

  bool is_implemented() const {
    const std::optional<Format> of_weights = format_of(weights);
    if (of_weights && ops::traits(*of_weights).code.bits == 4)
      return activations == "bf16" || format_of(activations);
    return activations == weights && (of_weights || weights == "bf16" || weights == "fp16");
  }

  Step step(int64_t count, int64_t width, const Input& experts) const {
    const Type floats = activations == "fp16" ? f16 : bf16;
    Step moe("moe", {{"x", Input{floats, {tokens, hidden}}},
                     {"weights", Input{f32, experts.shape, Input::Scales}},
                     {"experts", experts}});
    // Inputs of our size would overflow `f16` without it.
    if (floats == f16) moe["limit"] = 7.0;
    for (const auto& [name, shape] : {std::pair{"gate_up", ops::Shape{count, 2 * width, hidden}},
                                      {"down", {count, hidden, width}}}) {
      if (const std::optional<Format> format = format_of(weights)) {
        set_weight(moe, name, {*format, shape});
      } else {
        moe[name] = Input{floats, shape};
      }
    }
    if (const std::optional<Format> format = format_of(activations))
      moe["x_format"] = std::string(ops::traits(*format).name);
    return moe;
  }
};

}  // namespace

Job moe_job(Fields& args) {
  const Layer layer{args.positive("num_tokens"), args.positive("hidden"),
                    args.flat_dtype("dtype_act", "bf16"), args.flat_dtype("dtype_weight", "bf16")};
  const int64_t width = args.positive("intermediate");
  const int64_t total = args.positive("num_experts");
  const int64_t k = args.positive("top_k");
  const int64_t count = pieces(total, args.positive("expert_parallel_size", 1));
  const int64_t routed_width = share_of(args, width, "routed_tensor_parallel_size");
  const int64_t shared_width = share_of(args, width, "shared_tensor_parallel_size");
  const int64_t shared = args.integer("n_shared_experts", 0);
  const std::string spread =
      args.choice("expert_distribution", {"uniform", "zipf", "single_hot"}, "uniform");
  args.finish();
  if (k > std::min(total, Input::kMostSlots) || total > INT32_MAX || shared < 0 || shared > 1024) {
    throw Refusal{
        "invalid_dimensions",
        format("a token cannot have {} of {} experts and {} shared ones", k, total, shared)};
  }
  if (!layer.is_implemented()) {
    throw Refusal{"operand_format_not_implemented",
                  format("the library has no experts of {} for activations in {}", layer.weights,
                         layer.activations)};
  }

  const Input::Fill fill =
      spread == "uniform" ? Input::Uniform : (spread == "zipf" ? Input::Zipf : Input::SingleHot);
  Job job{{layer.step(count, routed_width, {i32, {layer.tokens, k}, fill, total})},
          format("{}; {}", layer.activations, layer.weights)};
  job.steps[0]["total_experts"] = total;
  if (shared > 0)
    job.steps.push_back(
        layer.step(1, shared * shared_width, {i32, {layer.tokens, 1}, Input::Exactly, 0}));
  return job;
}

}  // namespace tilewright::bench
