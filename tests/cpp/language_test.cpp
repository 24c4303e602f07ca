// The C++ tile language, through the public headers alone.
#include "tilewright/language.h"

#include <gtest/gtest.h>

#include <numeric>

#include "tilewright/compile.h"

namespace tilewright {
namespace {

using Ints = std::vector<int32_t>;

Ints iota(int count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

/// Runs a kernel whose first parameter is `data`, on both paths of the simulator and on the CPU.
Ints run(const Kernel& kernel, const Ints& data, const std::vector<Argument>& rest = {}) {
  std::vector<Ints> results;
  for (const char* target : {"sim:sm_90a", "sim:sm_80", "cpu"}) {
    Ints& values = results.emplace_back(data);
    const std::array shape{static_cast<int64_t>(values.size())};
    std::vector<Argument> arguments{TensorView{values.data(), i32, shape}};
    arguments.insert(arguments.end(), rest.begin(), rest.end());
    compile(kernel, {.target = target}).launch(arguments);
  }
  for (const Ints& result : results) EXPECT_EQ(result, results[0]);
  return results[0];
}

template <class Body>
Kernel one_block(int size, int threads, Body body) {
  KernelBuilder kernel("test");
  const Tensor data = kernel.input("data", i32, {size});
  for ([[maybe_unused]] Expr block : grid({1}, {.threads = threads})) body(data);
  return kernel.finish();
}

template <class Body>
void expect_error(int line, const std::string& text, Body body) {
  try {
    one_block(4, 32, body);
    ADD_FAILURE() << "no error: " << text;
  } catch (const CompileError& error) {
    EXPECT_NE(std::string(error.what()).find(text), std::string::npos) << error.what();
    EXPECT_TRUE(std::string_view(error.loc().file).ends_with("language_test.cpp")) << error.what();
    EXPECT_EQ(error.loc().line, line) << error.what();
  }
}

TEST(Language, LetKeepsAValueAndAnElementIsReadWhereItIsUsed) {
  const Kernel kernel = one_block(3, 1, [](const Tensor& data) {
    const Expr before = let("before", data(0));
    const Expr current = data(0);
    data(0) = 5;
    data(1) = before;
    data(2) = current;
  });
  EXPECT_EQ(run(kernel, {7, 0, 0}), (Ints{5, 7, 5}));
}

TEST(Language, BranchesNestAndOtherwiseBelongsToTheWhenBeforeIt) {
  const Kernel kernel = one_block(4, 1, [](const Tensor& data) {
    for (Expr i : unrolled(4)) {
      for (Taken _ : when(i < 2)) {
        for (Taken _ : when(i == 0)) data(i) = 10;
      }
      for (Taken _ : otherwise()) {
        for (Taken _ : when(i == 2)) data(i) = 20;
        for (Taken _ : otherwise()) data(i) = 30;
      }
      data(i) += 1;
    }
  });
  EXPECT_EQ(run(kernel, Ints(4)), (Ints{11, 1, 21, 31}));
}

TEST(Language, LoopsCountStopAndSkip) {
  const Kernel kernel = one_block(2, 1, [](const Tensor& data) {
    for (Expr i : serial(10, 0, -3)) {
      for (Taken _ : when(i == 7)) continue_loop();
      for (Taken _ : when(i == 1)) break_loop();
      data(0) += i;
    }
    const Element power = var("power", i32, 1);
    for (Taken _ : repeat_while(power < 100)) power *= 3;
    data(1) = power;
  });
  EXPECT_EQ(run(kernel, Ints(2)), (Ints{14, 243}));
}

TEST(Language, RegionsViewsAndReductions) {
  const Kernel kernel = one_block(24, 64, [](const Tensor& data) {
    const Tensor cube = data.view(i32, {4, 2, 3});
    const Tile rows = fragment("rows", i32, {2, 3});
    const Tile columns = shared("columns", i32, {3, 2});
    const Tile sums = fragment("sums", i32, {3});
    const Tile peak = fragment("peak", i32, {1});
    copy(cube.at(Slice{2, 4}, 1, all), rows);
    transpose(rows, columns);
    fill(sums, 100);
    reduce_sum(columns, sums, {.clear = false});
    reduce_max(sums, peak);
    for (Expr i : parallel(3)) data(i) = sums(i) - peak(0);
    atomic_add_tile(data.at(3), sums);
  });
  Ints result = run(kernel, iota(24));
  result.resize(7);
  EXPECT_EQ(result, (Ints{-4, -2, 0, 139, 142, 145, 6}));
}

TEST(Language, RunningMaximaAndTheLargestMagnitude) {
  const Kernel kernel = one_block(5, 32, [](const Tensor& data) {
    const Tile values = fragment("values", i32, {4});
    const Tile peak = fragment("peak", i32, {1});
    copy(data.at(0), values);
    reduce_absmax(values, peak);
    cummax(values, values);
    copy(values, data.at(0));
    copy(peak, data.at(4));
  });
  EXPECT_EQ(run(kernel, {2, -9, 5, 3, 0}), (Ints{2, 2, 5, 5, 9}));
}

TEST(Language, ThreadsExchangeValues) {
  const Kernel kernel = one_block(3, 64, [](const Tensor& data) {
    const Expr t = thread_index();
    const Expr total = warp_sum(t);
    const Expr neighbour = shuffle_xor(t, 1);
    for (Taken _ : when(t % 32 != 4)) exit_thread();
    atomic_add(data(0), total);
    atomic_max(data(1), neighbour);
    atomic_min(data(2), -neighbour);
  });
  EXPECT_EQ(run(kernel, Ints(3)), (Ints{2016, 37, -37}));
}

TEST(Language, LaunchesShareAWorkspaceAndTakeSizesAndScalars) {
  KernelBuilder kernel("add_total");
  const Expr n = kernel.dynamic("n");
  const Tensor data = kernel.input("data", i32, {n});
  const Expr factor = kernel.scalar("factor", i32);
  const Tensor total = kernel.cleared_workspace("total", i32, {1});
  require(factor > 0, "the factor must be positive");
  for (Expr i : grid({n}, {.threads = 1})) atomic_add(total(0), data(i));
  for (Expr i : grid({n}, {.threads = 1})) data(i) += total(0) * factor;
  const Kernel finished = kernel.finish();

  EXPECT_EQ(run(finished, {1, 2, 3}, {int64_t{10}}), (Ints{61, 62, 63}));
  EXPECT_THROW(run(finished, {1}, {int64_t{0}}), ArgumentError);
  EXPECT_THROW(kernel.finish(), CompileError);
}

TEST(Language, AKernelCanBeBuiltWhileAnotherIsOpen) {
  const auto store = [](const Tensor& data) { data(0) = 1; };
  const Kernel outer = one_block(1, 1, [&](const Tensor& data) {
    EXPECT_EQ(run(one_block(1, 1, store), {0}), Ints{1});
    data(0) = 2;
  });
  EXPECT_EQ(run(outer, {0}), Ints{2});
}

TEST(Language, AMistakeIsReportedAtItsLine) {
  expect_error(__LINE__, "takes 1 indices", [](const Tensor& data) { data(0, 0) = 1; });
  expect_error(__LINE__, "takes 1 indices", [](const Tensor& data) { clear(data.at(all, 0)); });
  expect_error(__LINE__, "`t`", [](const Tensor& data) { copy(data, shared("t", i32, {8})); });
  expect_error(__LINE__, "has no value", [](const Tensor& data) { fill(data, Expr()); });
  expect_error(__LINE__ + 1, "directly after", [](const Tensor& data) {
    for (Taken _ : otherwise()) clear(data);
  });
  expect_error(__LINE__ + 1, "did not run to its end", [](const Tensor& data) {
    for (Expr i : serial(4)) {
      data(i) = 0;
      break;
    }
  });
  EXPECT_THROW(sync_threads(), CompileError);
}

}  // namespace
}  // namespace tilewright
