#include "weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

namespace generate {
namespace {

using Shape = std::vector<int64_t>;

constexpr int64_t kLargest = 1 << 24;

std::string spell(const Shape& shape) {
  std::string text;
  for (const int64_t extent : shape) text += (text.empty() ? "" : " x ") + std::to_string(extent);
  return text;
}

double positive(const Gguf& file, const std::string& key, std::optional<double> otherwise = {}) {
  const double value = file.get<double>(key, otherwise);
  if (!(value > 0 && value < 1e30)) throw BadFile("`" + key + "` is " + std::to_string(value));
  return value;
}

class Loader {
 public:
  Loader(Gguf& file, tw::Device& device) : file_(file), device_(device) {}

  bool has(const std::string& name) const { return file_.tensors().contains(name + ".weight"); }
  int64_t bytes() const { return bytes_; }

  std::vector<float> floats(const std::string& name, int64_t length) {
    const Gguf::Tensor& tensor = take(name, {length});
    if (tensor.type != "f32") throw BadFile("`" + name + "` must be f32, but is " + tensor.type);
    std::vector<float> values(length);
    std::memcpy(values.data(), file_.data(tensor).data(), tensor.bytes);
    return values;
  }

  tw::ops::Array vector(const std::string& name, int64_t length) {
    return make_array(device_, tw::f32, {length}, floats(name, length).data());
  }

  Matrix matrix(const std::string& name, int64_t rows, int64_t columns) {
    return stack({{name, rows}}, columns)[0];
  }

  Stack stack(const std::vector<std::pair<std::string, int64_t>>& parts, int64_t columns) {
    std::vector<std::pair<Gguf::Tensor, std::vector<char>>> runs;
    for (const auto& [name, rows] : parts) {
      const Gguf::Tensor& tensor = take(name, {rows, columns});
      if (tensor.type == "f32") throw BadFile("`" + name + "` is f32: convert the model to f16");
      runs.emplace_back(tensor, file_.data(tensor));
    }
    auto& [whole, data] = runs[0];
    const auto fits = [type = whole.type](const auto& run) { return run.first.type == type; };
    const bool joins = whole.type != "i2_s" && std::ranges::all_of(runs, fits);
    for (; joins && runs.size() > 1; runs.erase(runs.begin() + 1)) {
      whole.shape[0] += runs[1].first.shape[0];
      data.insert(data.end(), runs[1].second.begin(), runs[1].second.end());
    }
    Stack matrices;
    for (const auto& [tensor, bytes] : runs) matrices.push_back(prepare(tensor, bytes));
    return matrices;
  }

  /// To pass over a bias, say, would give plausible and wrong text.
  void expect_no_more() const {
    for (const auto& [name, tensor] : file_.tensors()) {
      if (!taken_.contains(name))
        throw BadFile("it has a tensor `" + name + "`, which Llama has not");
    }
  }

 private:
  Matrix prepare(const Gguf::Tensor& tensor, const std::vector<char>& data) {
    if (tensor.type == "f16" || tensor.type == "bf16")
      return make_array(device_, tensor.type == "f16" ? tw::f16 : tw::bf16, tensor.shape,
                        data.data());
    const int64_t rows = tensor.shape[0];
    const int64_t trailer = tensor.type == "i2_s" ? sizeof(float) : 0;
    const tw::ops::Array blocks =
        make_array(device_, tw::u8, {rows, (std::ssize(data) - trailer) / rows}, data.data());
    tw::ops::Weight weight(blocks);
    tw::ops::Array scale;
    if (trailer > 0)
      weight.scales = scale = make_array(device_, tw::f32, {1}, &data[data.size() - trailer]);
    tw::ops::PreparedWeight prepared = tw::ops::prepare_weight(weight, "gguf_" + tensor.type);
    device_.synchronize(nullptr);
    return prepared;
  }

  const Gguf::Tensor& take(const std::string& name, const Shape& shape) {
    if (!has(name)) throw BadFile("the tensor `" + name + ".weight` is missing");
    const Gguf::Tensor& tensor = file_.tensors().at(*taken_.insert(name + ".weight").first);
    if (tensor.shape != shape)
      throw BadFile("`" + name + "` must be " + spell(shape) + ", but is " + spell(tensor.shape));
    bytes_ += tensor.bytes;
    return tensor;
  }

  Gguf& file_;
  tw::Device& device_;
  std::set<std::string> taken_;
  int64_t bytes_ = 0;
};

std::vector<float> rope_frequencies(const Gguf& file, Loader& load, int64_t head) {
  const int64_t pairs = file.number("llama.rope.dimension_count", 2, head, head) / 2;
  const double base = positive(file, "llama.rope.freq_base", 10000);
  const auto scaling = file.get<std::string>("llama.rope.scaling.type", "linear");
  if (scaling != "none" && scaling != "linear")
    throw BadFile("the rotary scaling `" + scaling + "` is not supported");
  if (file.get<double>("llama.rope.scaling.attn_factor", 1) != 1)
    throw BadFile("a rotary `attn_factor` is not supported");
  const double stretch = scaling == "none" ? 1
                                           : positive(file, "llama.rope.scaling.factor",
                                                      positive(file, "llama.rope.scale_linear", 1));
  std::vector<float> values =
      load.has("rope_freqs") ? load.floats("rope_freqs", pairs) : std::vector<float>(pairs, 1);
  for (int i = 0; i < pairs; ++i)
    values[i] =
        static_cast<float>(std::pow(base, -i / static_cast<double>(pairs)) / stretch / values[i]);
  return values;
}

}  // namespace

Sizes::Sizes(const Gguf& file, int64_t vocabulary) : vocabulary(vocabulary) {
  if (const auto name = file.get<std::string>("general.architecture"); name != "llama")
    throw BadFile("its architecture is `" + name + "`, and not `llama`");
  file.number("split.count", 0, 1, 1);
  layers = file.number("llama.block_count", 1, kLargest);
  width = file.number("llama.embedding_length", 1, kLargest);
  hidden = file.number("llama.feed_forward_length", 1, kLargest);
  heads = file.number("llama.attention.head_count", 1, width);
  kv_heads = file.number("llama.attention.head_count_kv", 1, heads, heads);
  head = file.number("llama.attention.key_length", 2, 512, width / heads);
  context = file.number("llama.context_length", 1, kLargest);
  eps = positive(file, "llama.attention.layer_norm_rms_epsilon");
  if (heads % kv_heads != 0) throw BadFile("its heads cannot share their keys evenly");
}

Weights::Weights(Gguf& file, const Sizes& s, tw::Device& device) {
  Loader load(file, device);
  head = embedding = load.matrix("token_embd", s.vocabulary, s.width);
  if (load.has("output")) {
    bytes_for_a_token = -load.bytes();
    head = load.matrix("output", s.vocabulary, s.width);
  }
  const std::vector<float> rates = rope_frequencies(file, load, s.head);
  frequencies = make_array(device, tw::f32, {std::ssize(rates)}, rates.data());
  last_norm = load.vector("output_norm", s.width);
  while (std::ssize(layers) < s.layers) {
    const std::string own = "blk." + std::to_string(layers.size()) + ".";
    layers.push_back(
        {load.vector(own + "attn_norm", s.width), load.vector(own + "ffn_norm", s.width),
         load.stack({{own + "attn_q", s.heads * s.head},
                     {own + "attn_k", s.kv_heads * s.head},
                     {own + "attn_v", s.kv_heads * s.head}},
                    s.width),
         load.stack({{own + "ffn_gate", s.hidden}, {own + "ffn_up", s.hidden}}, s.width),
         load.matrix(own + "attn_output", s.width, s.heads * s.head),
         load.matrix(own + "ffn_down", s.width, s.hidden)});
  }
  load.expect_no_more();
  bytes_for_a_token += load.bytes();
}

tw::ops::Array make_array(tw::Device& device, tw::Type type, Shape shape, const void* data) {
  size_t bytes = type.bytes();
  for (const int64_t extent : shape) bytes *= extent;
  const tw::Handle memory = device.allocate(bytes);
  data != nullptr ? device.copy(memory.get(), data, bytes, nullptr)
                  : device.clear(memory.get(), bytes, nullptr);
  device.synchronize(nullptr);
  return {memory.get(), type, std::move(shape), device.id(), memory};
}

}  // namespace generate
