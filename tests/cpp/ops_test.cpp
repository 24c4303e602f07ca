// The operators from C++, on the CPU and on a GPU if there is one. The Python tests check
// their arithmetic in depth.
#include "tilewright/ops.h"

#include <random>

#include "harness.h"

namespace tilewright {
namespace {

constexpr int64_t kN = 72, kK = 144;

class Operators : public testing::TestWithParam<DeviceId::Kind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceId::Cuda && Device::cuda_count() == 0) GTEST_SKIP() << "no GPU";
  }
  static Device& device() { return Device::get({GetParam()}); }

  /// Small whole numbers, which quantise without error and sum exactly.
  ops::Array random(int64_t rows, int64_t columns) {
    ops::Array array{.type = f32, .shape = {rows, columns}, .device = device().id()};
    array.memory = device().allocate(rows * columns * sizeof(float));
    array.data = array.memory.get();
    refill(array);
    return array;
  }

  void refill(const ops::Array& array) {
    std::vector<float> values(array.shape[0] * array.shape[1]);
    for (float& value : values) value = static_cast<float>(random_() % 7) - 3;
    device().copy(array.data, values.data(), values.size() * sizeof(float), nullptr);
    device().synchronize(nullptr);
  }

  static std::vector<float> read(const ops::Array& array) {
    std::vector<float> values(array.shape[0] * array.shape[1]);
    device().copy(values.data(), array.data, values.size() * sizeof(float), nullptr);
    device().synchronize(nullptr);
    return values;
  }

  static std::vector<float> product(const ops::Array& x, const ops::Array& w) {
    const std::vector<float> a = read(x), b = read(w);
    std::vector<float> sums(x.shape[0] * kN);
    for (size_t i = 0; i < sums.size(); ++i) {
      for (int64_t k = 0; k < kK; ++k) sums[i] += a[i / kN * kK + k] * b[i % kN * kK + k];
    }
    return sums;
  }

 private:
  std::mt19937 random_;
};

INSTANTIATE_TEST_SUITE_P(, Operators, testing::Values(DeviceId::Host, DeviceId::Cuda));

TEST_P(Operators, EveryFormOfAProductAgrees) {
  const ops::Array x = random(3, kK), w = random(kN, kK);
  const ops::PreparedWeight weight = ops::prepare_weight(w, "fp8_block");
  EXPECT_EQ(read(ops::linear(x, weight, {.out_dtype = f32})), product(x, w));
  EXPECT_EQ(read(ops::linear(ops::quantize(x, "e4m3"), weight, {.out_dtype = f32})), product(x, w));
  EXPECT_EQ(read(ops::matmul(x, w, {.transpose_b = true})), product(x, w));
}

TEST_P(Operators, EachTokenMeetsItsOwnExpert) {
  const ops::Array x = random(7, kK), w = random(2 * kN, kK);
  const std::array<int64_t, 3> shape{2, kN, kK};
  const ops::PreparedWeight weights =
      ops::prepare_weight(TensorView{w.data, f32, shape, nullptr, w.device}, "mxfp4");
  const ops::Array logits = random(7, 2);
  const ops::Routing routing = ops::route(logits, 1, {.normalize = true});
  const ops::Permuted sorted = ops::permute(x, routing.experts, 2);
  const ops::Array rows = ops::grouped_linear(
      sorted.rows, weights, {.counts = sorted.counts, .out_dtype = f32, .x_format = "fp8_block"});
  const std::vector<float> y = read(ops::combine(rows, sorted.places, routing.weights));

  ops::Array second = w;
  second.data = static_cast<float*>(w.data) + kN * kK, second.shape[0] = kN;
  const std::array products{product(x, w), product(x, second)};
  const std::vector<float> scores = read(logits);
  for (size_t i = 0; i < y.size(); ++i)
    EXPECT_EQ(y[i], products[scores[i / kN * 2 + 1] > scores[i / kN * 2]][i]);
}

TEST_P(Operators, AGraphHoldsTheWorkspaceOfACall) {
  const ops::Array x = random(12, kK), w = random(kN, kK), out = random(12, kN);
  const ops::PreparedWeight weight = ops::prepare_weight(w, "fp8_block");
  const Handle stream = device().create_stream();
  const auto layer = [&] {
    const ops::Array y = ops::linear(x, weight, {.out_dtype = f32}, {.stream = stream.get()});
    device().copy(out.data, y.data, 12 * kN * sizeof(float), stream.get());
  };
  const Handle graph = device().capture(stream.get(), layer);
  refill(x);
  device().replay(graph, stream.get());
  device().synchronize(stream.get());
  EXPECT_EQ(read(out), product(x, w));
}

TEST_P(Operators, BadArgumentsAreRefusedAtTheCallersLine) {
  const ops::Array x = random(2, kK);
  ops::PreparedWeight weight = ops::prepare_weight(random(kN, 16), "fp8_block");
  EXPECT_TRUE(fails_with<ArgumentError>([&] { ops::linear(x, weight); },
                                        {"ops_test.cpp", "`x` must have shape (2, 16)"}));
  weight.format = "int3";
  EXPECT_TRUE(fails_with<ArgumentError>([&] { ops::linear(x, weight); }, {"but is \"int3\""}));
}

}  // namespace
}  // namespace tilewright
