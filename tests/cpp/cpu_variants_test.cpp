// What each variant of target `cpu` does with instructions of its own.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "cpu/processor.h"
#include "harness.h"
#include "support/formats.h"
#include "tilewright/language.h"
#include "tilewright/math.h"

namespace tilewright {
namespace {

/// A tensor of any type, whose elements are read and written as bits.
class Bits {
 public:
  Bits(Type type, std::vector<int64_t> shape)
      : type_(type),
        shape_(std::move(shape)),
        words_(constant(product(to_exprs(shape_))) * type.bits / 64 + 1) {}

  uint64_t at(int64_t i) const {
    return words_[i * type_.bits / 64] >> i * type_.bits % 64 & mask();
  }
  void set(int64_t i, uint64_t bits) {
    words_[i * type_.bits / 64] |= (bits & mask()) << i * type_.bits % 64;
  }
  void set_whole(int64_t i, int n) { set(i, type_.is_float() ? encode(type_, n) : n); }
  TensorView view() { return {words_.data(), type_, shape_}; }

 private:
  uint64_t mask() const { return ~uint64_t{0} >> (64 - type_.bits); }

  Type type_;
  std::vector<int64_t> shape_;
  std::vector<uint64_t> words_;
};

class CpuVariant : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override {
    const auto variant = std::ranges::find(Cpu::kNames, GetParam()) - Cpu::kNames.begin();
    if (!cpu::host_cpu().has(static_cast<Cpu::Variant>(variant)))
      GTEST_SKIP() << "not this processor's";
  }

  static void run(const Kernel& kernel, std::initializer_list<Argument> arguments) {
    const CompiledKernel code = compile(kernel, {"cpu:" + std::string(GetParam())});
    EXPECT_TRUE(code.report().remarks.empty());
    code.launch(arguments);
  }

  static Bits map(Type from, Type to, const std::vector<uint64_t>& inputs,
                  FunctionRef<Expr(const Expr&)> function) {
    const int64_t count = std::ssize(inputs);
    KernelBuilder kernel("map");
    const Tensor in = kernel.input("in", from, {count});
    const Tensor out = kernel.output("out", to, {count});
    for (const Expr& block : grid({ceil_div(count, 256)})) {
      for (const Expr& i : parallel(256)) out(block * 256 + i) = function(in(block * 256 + i));
    }
    Bits x(from, {count}), y(to, {count});
    for (int64_t i = 0; i < count; ++i) x.set(i, inputs[i]);
    run(kernel.finish(), {x.view(), y.view()});
    return y;
  }

  static void expect_casts(Type from, Type to, const std::vector<uint64_t>& inputs) {
    const Bits results = map(from, to, inputs, [&](const Expr& x) { return cast(to, x); });
    for (int64_t i = 0; i < std::ssize(inputs); ++i) {
      const double value = decode(from, inputs[i]);
      if (to == f32 && std::isnan(value) && std::isnan(decode(to, results.at(i)))) continue;
      ASSERT_EQ(results.at(i), encode(to, value))
          << from.name() << " " << value << " to " << to.name();
    }
  }

 private:
  const ScopedVariable target_{"TILEWRIGHT_TARGET", nullptr};
};

INSTANTIATE_TEST_SUITE_P(, CpuVariant, testing::ValuesIn(Cpu::kNames),
                         [](auto& test) { return std::string(test.param); });

TEST_P(CpuVariant, ConvertsEveryCodeAndEveryTieAsAGpuDoes) {
  for (const Type type : {f16, bf16, e4m3, e5m2, e2m1, e8m0}) {
    std::vector<uint64_t> codes, floats;
    for (const uint32_t bits : {0U, 1U, 0x7F7FFFFFU, 0x7F800000U, 0x7F800001U, 0x7FFFFFFFU})
      floats.insert(floats.end(), {bits, bits | 1U << 31});
    for (uint64_t code = 0; code < uint64_t{1} << type.bits; ++code) {
      codes.push_back(code);
      const uint64_t tie = encode(f32, (decode(type, code) + decode(type, code + 1)) / 2);
      floats.insert(floats.end(), {encode(f32, decode(type, code)), tie - 1, tie, tie + 1});
    }
    expect_casts(type, f32, codes);
    expect_casts(f32, type, floats);
  }
}

TEST_P(CpuVariant, KeepsNeighboursOfANanRight) {
  constexpr int kSpacing = 67;  // So that the NaNs visit every lane of four vectors.
  std::mt19937 random;
  std::vector<uint64_t> floats(kSpacing * 32);
  for (size_t i = 0; i < floats.size(); ++i)
    floats[i] = i % kSpacing == 0 ? random() | 0x7F800001 : random() & 0xBFFFFFFF;
  for (const Type type : {f16, bf16, e4m3, e5m2}) expect_casts(f32, type, floats);
}

TEST_P(CpuVariant, DropsTheHighBitsOfIntegers) {
  std::mt19937 random;
  std::vector<uint64_t> words(1000);
  std::ranges::generate(words, std::ref(random));
  for (const Type type : {i8, u8, i16, u16}) {
    const Bits results = map(i32, type, words, [&](const Expr& x) { return cast(type, x); });
    for (int64_t i = 0; i < std::ssize(words); ++i)
      ASSERT_EQ(results.at(i), words[i] % (1U << type.bits)) << type.name() << ", element " << i;
  }
}

TEST_P(CpuVariant, ExtendsTheSignsOfBytes) {
  std::vector<uint64_t> bytes(300);
  std::iota(bytes.begin(), bytes.end(), 0);
  const Bits results = map(i8, i32, bytes, [](const Expr& x) { return cast(i32, x); });
  for (int64_t i = 0; i < std::ssize(bytes); ++i)
    ASSERT_EQ(static_cast<int32_t>(results.at(i)), static_cast<int8_t>(i));
}

TEST_P(CpuVariant, TransposesTilesWithinATensorAndAtItsEdges) {
  constexpr int kRows = 70, kColumns = 110, kHeight = 32, kWidth = 48;
  KernelBuilder kernel("turn");
  const Tensor in = kernel.input("in", u32, {kRows, kColumns});
  const Tensor out = kernel.output("out", u32, {kColumns, kRows});
  for (auto [down, across] : grid({ceil_div(kRows, kHeight), ceil_div(kColumns, kWidth)})) {
    const Expr top = down * kHeight, left = across * kWidth;
    transpose(in.at(Slice{top, top + kHeight}, Slice{left, left + kWidth}),
              out.at(Slice{left, left + kWidth}, Slice{top, top + kHeight}));
  }
  Bits x(u32, {kRows, kColumns}), y(u32, {kColumns, kRows});
  for (int i = 0; i < kRows * kColumns; ++i) x.set(i, i + 1);
  run(kernel.finish(), {x.view(), y.view()});
  for (int i = 0; i < kRows * kColumns; ++i)
    ASSERT_EQ(y.at(i), x.at(i % kRows * kColumns + i / kRows)) << "element " << i;
}

TEST_P(CpuVariant, RaisesTwoToAPower) {
  std::vector<uint64_t> powers{encode(f32, -INFINITY)};
  for (int i = -12500; i < 12700; i += 7) powers.push_back(encode(f32, i / 100.0));
  const Bits results = map(f32, f32, powers, [](const Expr& x) { return exp2(x); });
  for (int64_t i = 0; i < std::ssize(powers); ++i) {
    const double expected = std::exp2(decode(f32, powers[i]));
    ASSERT_NEAR(decode(f32, results.at(i)), expected, expected * 0x1p-22);
  }
}

TEST_P(CpuVariant, MultipliesTilesThatFillNoRegisters) {
  constexpr int kM = 29, kN = 84, kK = 44;
  std::mt19937 random;
  bool transposed = false;
  for (const auto& [type, sum] : {std::pair{f32, f32},
                                  {f16, f32},
                                  {bf16, f32},
                                  {e4m3, f32},
                                  {f64, f64},
                                  {i8, i32},
                                  {i8, i32},
                                  {u8, i32},
                                  {i4, i32}}) {
    transposed = !transposed;
    const std::vector<int64_t> b_shape{transposed ? kN : kK, transposed ? kK : kN};
    KernelBuilder kernel("product");
    const Tensor a = kernel.input("a", type, {kM, kK});
    const Tensor b = kernel.input("b", type, to_exprs(b_shape));
    const Tensor c = kernel.output("c", f32, {kM, kN});
    for ([[maybe_unused]] const Expr& block : grid({1})) {
      const Tile a_tile = shared("a_tile", type, a.shape()),
                 b_tile = shared("b_tile", type, b.shape());
      const Tile total = fragment("total", sum, c.shape());
      copy(a, a_tile);
      copy(b, b_tile);
      gemm(a_tile, b_tile, total, {.transpose_b = transposed, .clear = true});
      copy(total, c);
    }

    const auto fill = [&, least = type == u8 ? 0 : -8,
                       span = type.is_float() || type == i4 ? 16 : 130](Bits& tensor, int count) {
      std::vector<int> values(count);
      for (int i = 0; i < count; ++i)
        tensor.set_whole(i, values[i] = least + static_cast<int>(random() % span));
      return values;
    };
    Bits x(type, {kM, kK}), y(type, b_shape), z(f32, {kM, kN});
    const std::vector<int> left = fill(x, kM * kK), right = fill(y, kK * kN);
    run(kernel.finish(), {x.view(), y.view(), z.view()});
    for (int i = 0; i < kM * kN; ++i) {
      int expected = 0;
      for (int k = 0; k < kK; ++k)
        expected += left[i / kN * kK + k] * right[transposed ? i % kN * kK + k : k * kN + i % kN];
      ASSERT_EQ(decode(f32, z.at(i)), expected) << type.name() << ", element " << i;
    }
  }
}

}  // namespace
}  // namespace tilewright
