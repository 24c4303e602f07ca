// How the simulator runs a lowered kernel.
#include "lowered_kernel.h"

namespace tilewright {
namespace {

using enum Intrinsic;
using Simulator = LoweredKernel;

TEST_F(Simulator, LanesLeaveLoopsAndTheKernelAtTheirOwnTimes) {
  const Expr i = make_var("i");
  const Block trip{when(i == 5, {{Jump{true}, {}}}), when(i % 2 == 1, {{Jump{false}, {}}}),
                   set(out, t, get(out, t) + i), when(t == 40 && i == 2, {call(Exit)})};
  run({{For{i, t % 9, trip}, {}}, set(out, t, get(out, t) + 100)});
  for (int thread = 0; thread < 64; ++thread) {
    const int sum = (thread % 9 > 2 ? 2 : 0) + (thread % 9 > 4 ? 4 : 0);
    EXPECT_EQ(output.data[thread], thread == 40 ? 2 : sum + 100) << thread;
  }
}

TEST_F(Simulator, AnIndexOutOfBoundsNamesLineBufferIndexAndThread) {
  const Stmt store = set(tile, t + 1, 0, {"kernel.py", 12});
  EXPECT_TRUE(reports({store}, {"kernel.py:12: ", "out of bounds", "`tile[64]`", "thread 63"}));
  EXPECT_TRUE(reports({set(out, t, get(in, t - 1))}, {"`in[-1]`", "thread 0 "}));
  const Stmt wrong_offset{Store{make_expr(Op::Address, u32, {t, t + 1}, out), 0}, {}};
  EXPECT_TRUE(reports({wrong_offset}, {"out of bounds", "`out[63]`"}));
}

TEST_F(Simulator, AGuardedLoadIsNotMade) {
  run({set(out, t, select(t > 0, get(in, t - 1), -5))});
  EXPECT_EQ(output.data[0], -5);
  EXPECT_EQ(output.data[63], 62);
}

TEST_F(Simulator, AVectorMustBeAligned) {
  EXPECT_TRUE(
      reports({call(Move, {at(tile, 0), at(in, 2), 16})}, {"misaligned", "`in[2]`", "16 bytes"}));
}

TEST_F(Simulator, AnUndefinedValueIsAFaultOnlyWhereItMatters) {
  const Expr garbage = get(tile, t) * 2;
  run({set(tile, t, garbage), set(out, t, select(t < 100, 1, garbage))});
  EXPECT_EQ(output.data[0], 1);
  EXPECT_TRUE(reports({set(out, t, garbage)}, {"undefined value", "`out[0]`"}));
  EXPECT_TRUE(reports({when(garbage > 0, {})}, {"undefined value", "a condition"}));
  EXPECT_TRUE(reports({set(out, garbage, 0)}, {"undefined value", "an index into `out`"}));
  EXPECT_TRUE(reports({set(out, t, 1 / get(in, t))}, {"division by zero", "thread 0 "}));
  const ScopedVariable unchecked("TILEWRIGHT_CHECK", "off");
  EXPECT_NO_THROW(run({set(out, t, garbage)}));
}

TEST_F(Simulator, ACopyLandsOnlyWhenItsGroupIsAwaited) {
  const auto with_wait = [&](int pending) -> Block {
    return {call(CopyAsync, {at(tile, t), at(in, t + 1), 4, t < 63}), call(CopyCommit),
            call(CopyWait, {pending}), set(out, t, get(tile, t))};
  };
  run(with_wait(0));
  EXPECT_EQ(output.data[62], 63);
  EXPECT_EQ(output.data[63], 0);
  EXPECT_TRUE(reports(with_wait(1),
                      {"asynchronous hazard", "`tile[0]`", "an asynchronous copy of thread 0"}));
}

TEST_F(Simulator, CopiesCanReportToAnMbarrier) {
  run({when(t == 0, {call(BarrierInit, {at(full, 0), 64})}), sync(),
       call(CopyAsync, {at(tile, t), at(in, t), 4, true}), call(CopyArrive, {at(full, 0)}),
       call(BarrierArrive, {at(full, 0)}), call(BarrierWait, {at(full, 0), 0}),
       set(out, t, get(tile, 63 - t))});
  EXPECT_EQ(output.data[1], 62);
}

TEST_F(Simulator, ATmaLoadLandsOnlyWhenItsPhaseIsAwaited) {
  const auto read_after = [&](int parity) -> Block {
    return {call(BarrierWait, {at(full, 0), parity}), set(out, t, get(tile, t))};
  };
  run(start_load(256), read_after(0));
  EXPECT_EQ(output.data, input.data);
  EXPECT_TRUE(reports(start_load(256), {"asynchronous hazard", "a TMA load"}, read_after(1)));
  EXPECT_TRUE(reports(start_load(256), {"TMA load in flight"}));
  EXPECT_TRUE(reports(start_load(272),
                      {"wrong byte count", "warps 0 to 1 wait", "`full[0]`", "awaits 16 bytes"},
                      read_after(0)));
  EXPECT_TRUE(reports(start_load(240), {"wrong byte count", "did not expect 16"}, read_after(0)));
  EXPECT_TRUE(reports(start_load(0), {"TMA load in flight"}));
  const ScopedVariable unowned("TILEWRIGHT_CHECK", "async=off");
  EXPECT_TRUE(reports(start_load(256), {"undefined value"}, read_after(1)));
}

TEST_F(Simulator, ATmaStoreReadsItsTileOnlyWhenAwaited) {
  const Block start{set(tile, t, t), call(FenceProxy), sync(),
                    when(t == 0, {call(TmaStore, {1, at(tile, 0), 0}), call(TmaCommit)})};
  const Stmt wait = call(TmaWaitRead, {0});
  const Stmt overwrite = when(t == 0, {set(tile, 0, 9)});
  run(start, {wait, overwrite});
  EXPECT_EQ(output.data, input.data);
  EXPECT_TRUE(
      reports(start, {"asynchronous hazard", "a TMA store of thread 0"}, {overwrite, wait}));
  EXPECT_TRUE(reports(start, {"may still be reading"}));
  const ScopedVariable unchecked("TILEWRIGHT_CHECK", "off");
  run(start, {overwrite, wait});
  EXPECT_EQ(output.data[0], 9);
}

TEST_F(Simulator, ADeadlockSaysWhatEachWarpWaitsFor) {
  const Stmt split{
      If{t < 32, {sync({"kernel.py", 3})}, {call(Barrier, {1, 64}, {}, {"kernel.py", 5})}}, {}};
  EXPECT_TRUE(
      reports({split}, {"deadlock", "kernel.py:3: note: warp 0 waits at barrier 0, which 1 of 2",
                        "kernel.py:5: note: warp 1 waits at barrier 1"}));
}

TEST_F(Simulator, BarriersDoNotWaitForWarpsThatHaveLeft) {
  const Expr any = make_var("any", boolean);
  run({when(t >= 32, {call(Exit)}), call(BarrierAny, {0, 0, t == 7}, any),
       set(out, t, cast(i32, any))});
  EXPECT_EQ(std::accumulate(output.data.begin(), output.data.end(), 0), 32);
}

TEST_F(Simulator, WarpWideOperationsNeedTheWholeWarp) {
  EXPECT_TRUE(reports({when(t < 20, {sync()})}, {"divergence", "thread 20 "}));
  const Stmt shuffle = call(ShuffleXor, {t, 1, 32, cast(u32, -1)}, make_var("other"));
  EXPECT_TRUE(reports({when(t < 20, {shuffle})}, {"divergence", "a shuffle"}));
}

TEST_F(Simulator, ABlockMaySpinOnALaterOneButNotForEver) {
  kernel.grid = {10};
  const ScopedVariable plain_loads("TILEWRIGHT_CHECK", "race=off");
  const Stmt spin{While{get(out, 0) < 10}, {}};
  const Stmt count = when(t == 0, {call(AtomicAdd, {at(out, 0), 1, 0})});
  EXPECT_TRUE(reports({spin}, {"deadlock", "in a loop that changes nothing"}));
  run({count, spin});
  EXPECT_EQ(output.data[0], 10);
}

}  // namespace
}  // namespace tilewright
