// Asynchronous loads and concurrent roles must still act in the order of the program.
#include <numeric>

#include "harness.h"
#include "tilewright/language.h"

namespace tilewright {
namespace {

/// A kernel from `in`, whose 8192 elements count up, to `out`, both 64 columns wide.
class ProgramOrder : public testing::TestWithParam<const char*> {
 protected:
  std::vector<int32_t> run(FunctionRef<void(const Tensor& in, const Tensor& out)> body) {
    KernelBuilder kernel("test");
    const Tensor in = kernel.input("in", i32, {128, 64});
    const Tensor out = kernel.output("out", i32, {128, 64});
    for ([[maybe_unused]] Expr block : grid({1})) body(in, out);

    HostTensor<int32_t> input(i32, {128, 64});
    HostTensor<int32_t> output(i32, {128, 64});
    std::iota(input.data.begin(), input.data.end(), 0);
    const ScopedVariable target("TILEWRIGHT_TARGET", GetParam());
    compile(kernel.finish()).launch({input.view(), output.view()});
    return output.data;
  }
};

INSTANTIATE_TEST_SUITE_P(, ProgramOrder, testing::Values("sim:sm_90a", "sim:sm_80", "cpu"));

TEST_P(ProgramOrder, ALaterLoadOverwritesAnEarlierOne) {
  const auto result = run([](const Tensor& in, const Tensor& out) {
    const Tile tile = shared("tile", i32, {16, 64});
    for (Expr step : pipelined(8, {.stages = 3})) {
      copy(in.at(step * 16, 0), tile);
      copy(in.at(0, 1), tile.at(Slice{3, 10}, Slice{0, 63}));
      copy(tile, out.at(step * 16, 0));
    }
  });
  for (int i = 0; i < 128 * 64; ++i) {
    const int row = i / 64 % 16;
    const bool overwritten = row >= 3 && row < 10 && i % 64 < 63;
    ASSERT_EQ(result[i], overwritten ? (row - 3) * 64 + i % 64 + 1 : i) << i;
  }
}

TEST_P(ProgramOrder, ALoadThatNothingReadsDoesNotLandInReusedMemory) {
  const auto result = run([](const Tensor& in, const Tensor& out) {
    const Tile unread = shared("unread", i32, {128, 64});
    const Tile tile = shared("tile", i32, {128, 64});
    copy(in, unread);
    for (auto [i, j] : parallel(128, 64)) tile(i, j) = -in(i, j);
    copy(tile, out);
  });
  for (int i = 0; i < 128 * 64; ++i) ASSERT_EQ(result[i], -i) << i;
}

TEST_P(ProgramOrder, ARoleWithALoopSeesWhatEarlierRolesWrote) {
  for (const int writers : {32, 64, 96}) {
    const auto result = run([&](const Tensor& in, const Tensor& out) {
      const Tile tile = shared("tile", i32, {128, 64});
      for (Taken _ : when(thread_index() >= writers)) {
        for (auto [i, j] : parallel(128, 64)) tile(i, j) = in(127 - i, j);
      }
      for (Taken _ : when(thread_index() < 64)) {
        const Element count = var("count", i32);
        for (Taken _ : repeat_while(count < 3)) count += 1;
        for (auto [i, j] : parallel(128, 64)) out(i, j) = tile(127 - i, j) + count;
      }
    });
    for (int i = 0; i < 128 * 64; ++i) ASSERT_EQ(result[i], i + 3) << writers << " " << i;
  }
}

TEST_P(ProgramOrder, ChainedGemmsTakeTheirLoadsInAnyOrderAndNumberOfStages) {
  for (const int stages : {1, 2}) {
    const auto result = run([&](const Tensor& in, const Tensor& out) {
      const Tile q = shared("q", f16, {64, 64});
      const Tile k = shared("k", f16, {64, 64});
      const Tile v = shared("v", f16, {64, 64});
      const Tile scores = fragment("scores", f32, {64, 64});
      const Tile weights = fragment("weights", f16, {64, 64});
      const Tile sum = fragment("sum", f32, {64, 64});
      fill(q, 1);
      clear(sum);
      for (Expr step : pipelined(3, {.stages = stages})) {
        for (auto [i, j] : parallel(64, 64)) v(i, j) = in(i, j) % 64 + step;
        for (auto [i, j] : parallel(64, 64)) k(i, j) = in(i, j) % 2;
        gemm(q, k, scores, {.transpose_b = true, .clear = true});
        copy(scores, weights);
        gemm(weights, v, sum);
      }
      copy(sum, out.at(0, 0));
    });
    for (int i = 0; i < 64 * 64; ++i) ASSERT_EQ(result[i], 32 * 64 * (3 * (i % 64) + 3)) << i;
  }
}

TEST_P(ProgramOrder, ThreadsThatExchangeInALoopMayJumpOutOfItApart) {
  const auto result = run([](const Tensor& /*in*/, const Tensor& out) {
    const Expr t = thread_index();
    const Tile cells = shared("cells", i32, {128});
    cells(t) = t;
    for (Expr trip : serial(4)) {
      const Expr seen = let("seen", cells((t + 33) % 128));
      for (Taken _ : when(t % 5 == trip)) break_loop();
      for (Taken _ : when(t % 3 == trip)) continue_loop();
      cells(t) += seen;
    }
    out(t, 0) = cells(127 - t);
  });
  std::vector<int> cells(128);
  std::iota(cells.begin(), cells.end(), 0);
  for (int trip = 0; trip < 4; ++trip) {
    const std::vector<int> seen = cells;
    for (int t = 0; t < 128; ++t)
      cells[t] += t % 5 > trip && t % 3 != trip ? seen[(t + 33) % 128] : 0;
  }
  for (int t = 0; t < 128; ++t) ASSERT_EQ(result[t * 64], cells[127 - t]) << t;
}

TEST_P(ProgramOrder, AReductionMayJoinTheFragmentsOfDifferentRoles) {
  const auto result = run([](const Tensor& in, const Tensor& out) {
    const Tile terms = fragment("terms", i32, {4, 64});
    const Tile sums = fragment("sums", i32, {64});
    for (Taken _ : when(thread_index() < 32)) copy(in.at(0, 0), terms);
    reduce_sum(terms, sums, {.axis = 0});
    for (Taken _ : when(thread_index() >= 32)) copy(sums, out.at(0, all));
  });
  for (int i = 0; i < 64; ++i) ASSERT_EQ(result[i], 4 * i + 6 * 64) << i;
}

TEST_P(ProgramOrder, ARoleMaySpinOnALaterOne) {
  const auto result = run([](const Tensor& /*in*/, const Tensor& out) {
    const Tile flag = shared("flag", i32, {1});
    clear(flag);
    for (Taken _ : when(thread_index() < 64)) {
      const Element seen = var("seen", i32);
      for (Taken _ : repeat_while(seen == 0)) seen = atomic_max(flag(0), 0);
      out(0, thread_index()) = seen;
    }
    for (Taken _ : otherwise()) atomic_max(flag(0), 7);
  });
  EXPECT_EQ(result[63], 7);
}

}  // namespace
}  // namespace tilewright
