#include "llama.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <utility>

namespace generate {
namespace {

namespace ops = tw::ops;

ops::Weight view(const Matrix& matrix) {
  return std::visit([](const auto& held) { return ops::Weight(held); }, matrix);
}

ops::Array reshaped(ops::Array array, std::vector<int64_t> shape) {
  array.shape = std::move(shape);
  return array;
}

/// Some of a product's columns, as tokens x heads x columns.
struct Heads {
  ops::Array array;
  std::array<int64_t, 3> strides;

  operator tw::TensorView() const {
    return {array.data, array.type, array.shape, strides.data(), array.device};
  }
};

/// The product with each matrix of a stack, which gives so many heads of `columns`.
std::vector<Heads> project(const ops::Array& x, const Stack& stack,
                           const std::vector<int64_t>& heads, int64_t columns, tw::Type type,
                           const tw::LaunchOptions& on) {
  std::vector<Heads> parts;
  for (const Matrix& matrix : stack) {
    const ops::Array y = ops::linear(x, view(matrix), {.out_dtype = type}, on);
    for (int64_t left = 0; left < y.shape[1]; left += parts.back().array.shape[1] * columns) {
      parts.push_back(
          {reshaped(y, {y.shape[0], heads[parts.size()], columns}), {y.shape[1], columns, 1}});
      parts.back().array.data = static_cast<char*>(y.data) + left * type.bytes();
    }
  }
  return parts;
}

}  // namespace

void* Arena::allocate(int /*parameter*/, tw::Type type, std::span<const int64_t> shape) {
  constexpr size_t kAlignment = 256, kLeastBlock = 16 << 20;
  size_t bytes =
      std::accumulate(shape.begin(), shape.end(), size_t(type.bytes()), std::multiplies());
  bytes += kAlignment - bytes % kAlignment;
  while (block_ < blocks_.size() && used_ + bytes > blocks_[block_].second) ++block_, used_ = 0;
  if (block_ == blocks_.size())
    blocks_.emplace_back(device_.allocate(std::max(bytes, kLeastBlock)),
                         std::max(bytes, kLeastBlock));
  return static_cast<char*>(blocks_[block_].first.get()) + std::exchange(used_, used_ + bytes);
}

Llama::Llama(const Sizes& sizes, const Weights& weights, int64_t context,
             const ops::SampleOptions& sampling, tw::Device& device)
    : sizes_(sizes),
      weights_(weights),
      sampling_(sampling),
      device_(device),
      stream_(device.create_stream()),
      inputs_(device.allocate(sizeof(Inputs))),
      arenas_{Arena(device), Arena(device)} {
  const std::vector<int64_t> shape{1, context, sizes.kv_heads, sizes.head};
  while (caches_.size() < weights.layers.size())
    caches_.push_back({make_array(device, tw::f16, shape), make_array(device, tw::f16, shape)});
}

int32_t Llama::feed(std::span<const int32_t> tokens, float draw) {
  int32_t next = -1;
  for (int64_t count = 0; !tokens.empty(); tokens = tokens.subspan(count)) {
    count = std::min(std::ssize(tokens), kAtOnce);
    Inputs inputs{draw, static_cast<int32_t>(length_ + count)};
    std::copy_n(tokens.begin(), count, inputs.tokens.begin());
    std::iota(inputs.positions.begin(), inputs.positions.end(), length_);
    length_ = inputs.length;
    device_.copy(inputs_.get(), &inputs, sizeof inputs, stream_.get());
    if (count == 1 && graph_) {
      device_.replay(graph_, stream_.get());
    } else {
      step(count);
      graph_ = count == 1 ? device_.capture(stream_.get(), [&] { step(1); }) : nullptr;
    }
    device_.copy(&next, next_.data, sizeof next, stream_.get());
    device_.synchronize(stream_.get());
  }
  return next;
}

std::vector<float> Llama::logits() const {
  std::vector<float> values(sizes_.vocabulary);
  device_.copy(values.data(), logits_.data, values.size() * sizeof(float), stream_.get());
  device_.synchronize(stream_.get());
  return values;
}

ops::Array Llama::input(size_t offset, tw::Type type, int64_t count) const {
  return {static_cast<char*>(inputs_.get()) + offset, type, {count}, device_.id()};
}

void Llama::step(int64_t count) {
  tw::LaunchOptions on{stream_.get()};
  const auto change_arena = [&] {
    Arena& other = arenas_[on.caller == arenas_.data() ? 1 : 0];
    other.rewind();
    on.caller = &other;
  };
  const auto norm = [&](const ops::Array& x, const ops::Array& weight) {
    return ops::rms_norm(x, weight, {sizes_.eps}, on);
  };
  const auto linear = [&](const ops::Array& x, const Matrix& weight,
                          const ops::MaybeTensor& add = {}) {
    return ops::linear(x, view(weight), {.bias = add, .out_dtype = tw::f32}, on);
  };

  change_arena();
  ops::Array x = ops::embedding(input(offsetof(Inputs, tokens), tw::i32, count),
                                view(weights_.embedding), {tw::f32}, on);
  for (size_t i = 0; const Layer& layer : weights_.layers) {
    change_arena();
    x = linear(attend(norm(x, layer.attention_norm), layer, caches_[i++], on), layer.out, x);
    const auto halves =
        project(norm(x, layer.hidden_norm), layer.gate_up, {1, 1}, sizes_.hidden, tw::f32, on);
    x = linear(reshaped(ops::swiglu(halves[0], halves[1], {}, on), {count, sizes_.hidden}),
               layer.down, x);
  }
  x.data = static_cast<float*>(x.data) + (count - 1) * sizes_.width;
  logits_ = linear(norm(reshaped(x, {1, sizes_.width}), weights_.last_norm), weights_.head);
  next_ = ops::sample(logits_, input(offsetof(Inputs, draw), tw::f32, 1), sampling_, on);
}

ops::Array Llama::attend(const ops::Array& x, const Layer& layer, const Cache& cache,
                         const tw::LaunchOptions& on) const {
  const int64_t count = x.shape[0];
  const ops::Array positions = input(offsetof(Inputs, positions), tw::i32, count);
  const ops::Array length = input(offsetof(Inputs, length), tw::i32, 1);
  const auto qkv = project(x, layer.qkv, {sizes_.heads, sizes_.kv_heads, sizes_.kv_heads},
                           sizes_.head, tw::f16, on);
  // GGUF files have the rows of `q` and `k` in the order that makes each pair neighbours.
  const auto rotate = [&](const Heads& heads) {
    return ops::rope(heads, positions, weights_.frequencies, {.interleaved = true}, on);
  };
  const ops::Array q = rotate(qkv[0]);
  ops::write_cache(cache.keys, positions, rotate(qkv[1]), on);
  ops::write_cache(cache.values, positions, qkv[2], on);
  const ops::Attended y =
      ops::attention(reshaped(q, {1, count, sizes_.heads, sizes_.head}), cache.keys, cache.values,
                     {.causal = true, .key_lengths = length, .out_dtype = tw::f32}, on);
  return reshaped(y.out, {count, sizes_.heads * sizes_.head});
}

}  // namespace generate
