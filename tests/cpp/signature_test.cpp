// How a call's arguments are checked, and what they determine.
#include "runtime/signature.h"

#include "harness.h"

namespace tilewright {
namespace {

class Binder : public testing::Test, public Caller {
 protected:
  void tensor(const char* name, Type type, std::vector<Expr> shape,
              std::vector<Expr> strides = {}) {
    const Buffer buffer =
        make_tensor(name, type, std::move(shape), std::move(strides), {"model.py", 7});
    program.parameters.push_back(
        {.name = name, .tensor = buffer, .read = true, .loc = buffer->loc});
  }

  /// No test looks behind the pointer.
  TensorView given(Type type, const std::vector<int64_t>& shape,
                   const std::vector<int64_t>& strides = {}) {
    return {memory.data(), type, shape, strides.empty() ? nullptr : strides.data()};
  }

  void* allocate(int /*parameter*/, Type /*type*/, std::span<const int64_t> shape) override {
    allocated.assign(shape.begin(), shape.end());
    return memory.data();
  }

  /// What `e` comes to in a call with these arguments.
  int64_t solve(const Expr& e, const std::vector<Argument>& arguments) {
    const Signature signature(program);
    Arena arena;
    const Invocation call = signature.bind(arguments, DeviceId::Host, {.caller = this}, arena);
    failed_guards = signature.failed_guards(call);
    return Formula(e, signature.symbols())(call.values);
  }

  testing::AssertionResult refuses(const std::vector<Argument>& arguments,
                                   const std::vector<std::string>& phrases) {
    return fails_with<ArgumentError>([&] { solve(0, arguments); }, phrases);
  }

  const Expr n = dynamic_size("n"), pitch = dynamic_size("pitch");
  Program program{.name = "f"};
  alignas(16) std::array<char, 32> memory{};
  std::vector<int64_t> allocated;
  GuardSet failed_guards = 0;
};

TEST_F(Binder, NamesTheArgumentThatIsWrong) {
  tensor("a", f16, {n, 8});
  tensor("b", f32, {n});
  const std::vector<int64_t> five{5}, five_by_eight{5, 8};
  const TensorView a = given(f16, five_by_eight);
  const TensorView b = given(f32, five);
  EXPECT_EQ(solve(n, {a, b}), 5);
  EXPECT_TRUE(refuses({a}, {"`f` takes 2 arguments", "gives 1"}));
  EXPECT_TRUE(refuses({a, given(i32, {5})}, {"model.py:7: ", "`b`", "float32", "int32"}));
  EXPECT_TRUE(refuses({a, given(f32, {5, 1})}, {"`b` must have 1 dimension", "(5, 1)"}));
  EXPECT_TRUE(refuses({a, given(f32, {6})}, {"`b` must have shape (n = 5), but has (6)"}));
  EXPECT_TRUE(refuses({given(f16, {5, 8}, {1, 5}), b}, {"`a` must be contiguous", "(1, 5)"}));
  EXPECT_TRUE(refuses({a, Absent{}}, {"`b` must be a tensor"}));
  EXPECT_TRUE(refuses({a, 1.5}, {"`b` must be a tensor", "a float"}));
  EXPECT_TRUE(refuses({a, TensorView{b.data, f32, five, nullptr, {DeviceId::Cuda, 1}}},
                      {"`b` is on cuda:1"}));
  EXPECT_TRUE(refuses({a, TensorView{nullptr, f32, five}}, {"`b`", "null"}));
  EXPECT_TRUE(refuses({a, TensorView{&memory[2], f32, five}}, {"`b` is not aligned"}));
  EXPECT_TRUE(
      refuses({given(f16, {int64_t{1} << 31, 8}), b}, {"`n` equal to 2147483648", "int32"}));
}

TEST_F(Binder, SolvesASizeThatIsLinearAndChecksTheRest) {
  tensor("groups", f32, {ceil_div(n, 128)});
  tensor("starts", i32, {2 * n + 1});
  EXPECT_EQ(solve(n, {given(f32, {2}), given(i32, {401})}), 200);
  EXPECT_TRUE(refuses({given(f32, {2}), given(i32, {400})}, {"`starts` must have shape"}));
  EXPECT_TRUE(refuses({given(f32, {3}), given(i32, {401})}, {"`groups` must have shape"}));
  program.parameters.pop_back();
  EXPECT_TRUE(refuses({given(f32, {1})}, {"do not determine the size `n`"}));
}

TEST_F(Binder, IgnoresStridesThatLeadNowhere) {
  tensor("a", f32, {n, 4});
  tensor("b", f32, {n, 4}, {pitch, 1});
  tensor("c", f32, {2, 4}, {pitch, 1});
  EXPECT_EQ(solve(pitch, {given(f32, {1, 4}, {99, 1}), given(f32, {1, 4}, {77, 1}),
                          given(f32, {2, 4}, {12, 1})}),
            12);
  EXPECT_EQ(solve(n, {given(f32, {0, 4}, {0, 0}), given(f32, {0, 4}), given(f32, {2, 4})}), 0);
  EXPECT_TRUE(refuses({given(f32, {2, 4}), given(f32, {2, 4}, {8, 1}), given(f32, {2, 4})},
                      {"`c`", "pitch = 8"}));
}

TEST_F(Binder, TakesNarrowElementsPackedInBytes) {
  tensor("weights", e2m1, {3, n}, {pitch, 1});
  EXPECT_EQ(solve(n, {given(u8, {3, 8})}), 16);
  EXPECT_EQ(solve(pitch, {given(e2m1.with_lanes(2), {3, 8}, {10, 1})}), 20);
  EXPECT_TRUE(refuses({given(u8, {3, 8}, {16, 2})}, {"`weights` is packed"}));
}

TEST_F(Binder, ChecksScalarsAndRequirements) {
  const Expr count = make_var("count", i8), scale = make_var("scale", f32);
  program.parameters = {{.name = "count", .scalar = count}, {.name = "scale", .scalar = scale}};
  program.requirements = {{scale > 0, "the scale is positive", {"model.py", 9}}};
  EXPECT_EQ(solve(cast(i32, scale * count), {int64_t{-4}, 2.5}), -10);
  EXPECT_EQ(solve(cast(i32, scale), {int64_t{0}, int64_t{3}}), 3);
  EXPECT_TRUE(refuses({int64_t{128}, 1.0}, {"`count` is 128", "int8"}));
  EXPECT_TRUE(refuses({1.0, 1.0}, {"`count` must be a scalar of type int8"}));
  EXPECT_TRUE(refuses({int64_t{1}, -1.0}, {"model.py:9: ", "the scale is positive"}));
}

TEST_F(Binder, AllocatesOutputsAndDoesWithoutWhatIsNeverTouched) {
  tensor("out", f32, {n - 2, 3});
  tensor("in", f32, {n});
  tensor("bias", f32, {pitch});
  program.parameters.back().read = false;
  EXPECT_EQ(solve(n, {NewTensor{}, given(f32, {7}), Absent{}}), 7);
  EXPECT_EQ(allocated, (std::vector<int64_t>{5, 3}));
  EXPECT_TRUE(
      refuses({NewTensor{}, given(f32, {1}), Absent{}}, {"`out` would have shape (-1, 3)"}));
}

TEST_F(Binder, MisalignmentFailsAGuardAndIsNoError) {
  tensor("a", f16, {4, n});
  tensor("b", f16, {8});
  const std::vector<int64_t> eight{8};
  solve(n, {given(f16, {4, 8}), given(f16, eight)});
  EXPECT_EQ(failed_guards, 0U);
  solve(n, {given(f16, {4, 9}), given(f16, eight)});
  EXPECT_EQ(failed_guards, 1U);
  solve(n, {given(f16, {4, 8}), TensorView{&memory[2], f16, eight}});
  EXPECT_EQ(failed_guards, 2U);
}

TEST_F(Binder, AnInputThatOverlapsAnOutputFailsAGuard) {
  for (const char* name : {"a", "b", "out"}) tensor(name, f16, {8});
  program.parameters.back().written = true;
  const std::vector<int64_t> eight{8};
  const TensorView first{memory.data(), f16, eight};
  const TensorView second{&memory[16], f16, eight};
  solve(0, {first, first, second});
  EXPECT_EQ(failed_guards, 0U);
  solve(0, {first, second, second});
  EXPECT_EQ(failed_guards, 0b10000U);
}

TEST_F(Binder, SizesMultiplyWithoutOverflowAndDivideTowardsMinusInfinity) {
  tensor("a", u8, {n});
  EXPECT_EQ(solve(n * n, {given(u8, {100000})}), 10000000000);
  EXPECT_EQ(solve((n - 10) / 4 * 10 + (n - 10) % 4, {given(u8, {1})}), -27);
  EXPECT_TRUE(
      fails_with<ArgumentError>([&] { solve(8 / n, {given(u8, {0})}); }, {"divided by zero"}));
}

}  // namespace
}  // namespace tilewright
