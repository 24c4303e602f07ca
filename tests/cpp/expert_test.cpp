// The expert operations, through the C++ tile language.
#include "tilewright/expert.h"

#include <gtest/gtest.h>

#include <numeric>

#include "harness.h"

namespace tilewright {
namespace {

using Ints = HostTensor<int32_t>;

/// Runs a kernel from `x`, which counts from 0, to `y`.
Ints run(const Kernel& kernel, std::vector<int64_t> from, std::vector<int64_t> to,
         const char* target = "sim:sm_90a") {
  Ints x(i32, std::move(from));
  Ints y(i32, std::move(to));
  std::iota(x.data.begin(), x.data.end(), 0);
  compile(kernel, {.target = target}).launch({x.view(), y.view()});
  return y;
}

constexpr int kTurns = 7;
constexpr int kWidth = 128;

/// Sums the rows of `x`, which a producer passes through a ring of two slots.
Kernel sum_through_ring(bool releases_early) {
  KernelBuilder kernel("sum_rows");
  const Tensor x = kernel.input("x", i32, {kTurns, kWidth});
  const Tensor y = kernel.output("y", i32, {kWidth});
  for ([[maybe_unused]] Expr block : grid({1}, {.threads = 160})) {
    const Tile rows = shared("rows", i32, {2, kWidth});
    const Ring ring(2, 32, 128);
    for ([[maybe_unused]] Taken _ : role({.first = 128, .threads = 32})) {
      for (Expr turn : serial(kTurns)) {
        const Expr slot = ring.acquire(turn);
        start_load(x.at(turn, all), rows.at(slot, all), ring.barrier(turn));
        ring.commit(turn);
      }
    }
    for ([[maybe_unused]] Taken _ : role({})) {
      const Tile total = fragment("total", i32, {kWidth});
      fill(total, 0);
      for (Expr turn : serial(kTurns)) {
        const Expr slot = ring.wait(turn);
        if (releases_early) ring.release(turn);
        for (Expr i : parallel(kWidth)) total(i) += rows(slot, i);
        if (!releases_early) ring.release(turn);
      }
      copy(total, y);
    }
  }
  return kernel.finish();
}

TEST(Expert, ARingHandsTilesFromOneRoleToAnother) {
  const Ints y = run(sum_through_ring(false), {kTurns, kWidth}, {kWidth});
  for (int i = 0; i < kWidth; ++i)
    EXPECT_EQ(y.data[i], kTurns * i + kWidth * kTurns * (kTurns - 1) / 2);
}

TEST(Expert, ASlotThatIsReleasedBeforeItIsReadIsReported) {
  EXPECT_TRUE(fails_with<CheckError>(
      [] {
        run(sum_through_ring(true), {kTurns, kWidth}, {kWidth});
      },
      {"rows", "expert_test.cpp"}));
}

Kernel swap_in_pairs() {
  KernelBuilder kernel("swap");
  const Tensor x = kernel.input("x", i32, {4, 32});
  const Tensor y = kernel.output("y", i32, {4, 32});
  for (Expr block : grid({4}, {.threads = 32, .cluster = {2, 1, 1}})) {
    const Tile row = shared("row", i32, {32});
    start_copy(x.at(block, all), row);
    wait_for_copies();
    sync_cluster();
    const Expr lane = thread_index();
    y(block, lane) = load_from_block(row(lane), 1 - rank_in_cluster());
    sync_cluster();
  }
  return kernel.finish();
}

TEST(Expert, TheBlocksOfAClusterReadEachOthersTiles) {
  const Ints y = run(swap_in_pairs(), {4, 32}, {4, 32});
  for (int i = 0; i < 128; ++i) EXPECT_EQ(y.data[i], i ^ 32);
}

TEST(Expert, ABlockTellsAnotherThatItsStoreHasLanded) {
  KernelBuilder kernel("relay");
  const Tensor x = kernel.input("x", i32, {2, 32});
  const Tensor y = kernel.output("y", i32, {4, 32});
  for (Expr block : grid({2}, {.threads = 32, .cluster = {2, 1, 1}})) {
    const Tile row = shared("row", i32, {32});
    const Tile landed = barriers("landed", 1, 32);
    copy(x.at(block, all), row);
    sync_cluster();
    start_store(row, y.at(block, all));
    wait_for_stores();
    arrive_in_block(landed(0), 1 - block);
    wait(landed(0), 0);
    y(2 + block, thread_index()) = y(1 - block, thread_index());
    sync_cluster();
  }
  const Ints result = run(kernel.finish(), {2, 32}, {4, 32});
  for (int i = 0; i < 64; ++i) EXPECT_EQ(result.data[64 + i], i ^ 32);
}

TEST(Expert, AClusterIsRefusedBeforeHopper) {
  EXPECT_TRUE(fails_with<CompileError>(
      [] {
        run(swap_in_pairs(), {4, 32}, {4, 32}, "sim:sm_80");
      },
      {"cluster"}));
}

TEST(Expert, LanesVoteAndMatch) {
  KernelBuilder kernel("votes");
  const Tensor x = kernel.input("x", i32, {32});
  const Tensor y = kernel.output("y", i32, {2, 32});
  for ([[maybe_unused]] Expr block : grid({1}, {.threads = 32})) {
    const Expr lane = thread_index();
    y(0, lane) = cast(i32, ballot(x(lane) < 5));
    y(1, lane) = cast(i32, match(x(lane) / 2));
  }
  const Ints result = run(kernel.finish(), {32}, {2, 32});
  for (int lane = 0; lane < 32; ++lane) {
    EXPECT_EQ(result.data[lane], 0b11111);
    EXPECT_EQ(static_cast<uint32_t>(result.data[32 + lane]), 3U << (lane / 2 * 2));
  }
}

TEST(Expert, AGivenLayoutDecidesWhichThreadRunsAnIteration) {
  KernelBuilder kernel("owners");
  kernel.input("x", i32, {1});
  const Tensor y = kernel.output("y", i32, {96});
  for ([[maybe_unused]] Expr block : grid({1}, {.threads = 32})) {
    const auto owner = [](const std::vector<Expr>& index, const Expr&) { return index[0] / 3; };
    for (const std::vector<Expr>& i : parallel_on({96}, owner)) y(i[0]) = thread_index();
  }
  const Ints result = run(kernel.finish(), {1}, {96});
  for (int i = 0; i < 96; ++i) EXPECT_EQ(result.data[i], i / 3);
}

TEST(Expert, TheSimulatorRefusesForeignCode) {
  KernelBuilder kernel("foreign");
  const Tensor x = kernel.input("x", i32, {1});
  const Tensor y = kernel.output("y", i32, {1});
  for ([[maybe_unused]] Expr block : grid({1}, {.threads = 1})) {
    import_source("__device__ int twice(const int* x) { return 2 * *x; }");
    y(0) = call(i32, "twice", {pointer_to(x(0))});
  }
  const Kernel foreign = kernel.finish();
  EXPECT_TRUE(fails_with<CompileError>([&] { run(foreign, {1}, {1}); }, {"twice"}));
}

}  // namespace
}  // namespace tilewright
