// The simulator's checks of the protocols that only lowering writes.
#include "lowered_kernel.h"

namespace tilewright {
namespace {

using enum Intrinsic;

class Protocol : public LoweredKernel {
 protected:
  Stmt init(int arrivals) const {
    return when(t == 0, {call(BarrierInit, {at(full, 0), arrivals})});
  }
  Stmt arrive() const { return call(BarrierArrive, {at(full, 0)}); }
  Stmt wait(int parity, const Loc& loc = {}) const {
    return call(BarrierWait, {at(full, 0), parity}, {}, loc);
  }

  /// A warpgroup multiplies a tile of zeros by itself, into `sum`.
  Block start_gemm(bool fences_proxy = true, bool fences_registers = true) {
    kernel.threads = 128;
    kernel.shared = {{matrix, 0}};
    kernel.shared_bytes = 2048;
    const Expr i = make_var("i");
    const Expr descriptor = make_int(u64, int64_t{8} << 16 | int64_t{16} << 32);
    Call gemm{Wgmma, {at(sum, 0), descriptor, descriptor, false}};
    gemm.matrix = {f16, f16, f32};
    return {{Allocate{sum}, {}},
            {For{i, 4, {set(matrix, t * 4 + i, 0)}}, {}},
            when(fences_proxy, {call(FenceProxy)}),
            sync(),
            when(fences_registers, {call(WgmmaFence)}),
            {gemm, {"kernel.py", 7}},
            call(WgmmaCommit)};
  }

  const Buffer matrix = array("matrix", Scope::Shared, 512);
  const Buffer sum = array("sum", Scope::Local, 4, f32);
};

TEST_F(Protocol, AnMbarrierOrdersWhatItsArrivalsDidBefore) {
  const auto hand_over = [&](const Stmt& between) -> Block {
    return {init(1), sync(), when(t < 32, {set(tile, t, t), between, when(t == 0, {arrive()})}),
            when(t >= 32, {wait(0), set(out, t, get(tile, t - 32))})};
  };
  run(hand_over(call(SyncWarp, {make_int(u32, -1)})));
  EXPECT_EQ(output.data[63], 31);
  EXPECT_TRUE(reports(hand_over(when(false, {})), {"race", "`tile[1]`", "thread 1 writes"}));
}

TEST_F(Protocol, AnMbarrierIsInitialisedBeforeOthersUseIt) {
  EXPECT_TRUE(reports({init(64), arrive()}, {"race", "`full[0]`", "initialises"}));
  EXPECT_TRUE(reports({init(1), when(t == 0, {call(TmaLoad, {0, at(tile, 0), at(full, 0), 0})})},
                      {"missing fence", "`full[0]`"}));
}

TEST_F(Protocol, APhaseMayNotEndWhileTheOneBeforeIsAwaited) {
  const Stmt lead = when(t == 0, {arrive()});
  const Stmt follow = when(t >= 32, {wait(0, {"kernel.py", 4})});
  run({init(1), sync(), lead, follow, sync(), lead});
  // The waiter is late in one schedule, and in time in the other.
  EXPECT_TRUE(reports({init(1), sync(), lead, lead, follow}, {"kernel.py:4: ", "lapped phase"}));
  const Stmt other = when(t == 32, {arrive()});
  const Stmt early = when(t < 32, {wait(1, {"kernel.py", 5})});
  EXPECT_TRUE(reports({init(1), sync(), early, other}, {"kernel.py:5: ", "lapped phase"}));
}

TEST_F(Protocol, APhaseMayNotEndBeforeItsBytesHaveLanded) {
  const auto load = [&](int first) {
    return call(TmaLoad, {0, at(tile, first), at(full, 0), first});
  };
  kernel.tensor_maps[0].box = {32};
  EXPECT_TRUE(
      reports({init(1), call(FenceBarrierInit), sync(),
               when(t == 0, {call(BarrierExpect, {at(full, 0), 128}), load(0), load(32)}), wait(0)},
              {"wrong byte count", "128 bytes that are on their way"}));
}

TEST_F(Protocol, TmaNeedsAFenceAfterStores) {
  const Stmt store =
      when(t == 0, {call(TmaStore, {1, at(tile, 0), 0}), call(TmaCommit), call(TmaWait, {0})});
  const Stmt fill = set(tile, t, t, {"kernel.py", 2});
  run({fill, sync(), call(FenceProxy), store});
  EXPECT_TRUE(reports({fill, sync(), store}, {"missing fence", "of `tile`", "kernel.py:2: note"}));
  EXPECT_TRUE(reports({call(FenceProxy), fill, sync(), store}, {"missing fence"}));
}

TEST_F(Protocol, AGemmOwnsItsRegistersAndTilesUntilItIsAwaited) {
  const Stmt done = call(WgmmaWait, {0});
  const Stmt read = when(t < 64, {set(out, t, cast(i32, get(sum, 3)) + 5)});
  const Stmt overwrite = set(matrix, t, 1);
  run(start_gemm(), {done, read, sync(), overwrite});
  EXPECT_EQ(output.data[9], 5);
  EXPECT_TRUE(
      reports(start_gemm(), {"asynchronous hazard", "`sum` is read", "kernel.py:7: note"}, {read}));
  EXPECT_TRUE(
      reports(start_gemm(), {"asynchronous hazard", "`sum`"}, {call(WgmmaWait, {1}), read}));
  EXPECT_TRUE(
      reports(start_gemm(), {"asynchronous hazard", "`matrix["}, {sync(), overwrite, done}));
  EXPECT_TRUE(reports(start_gemm(), {"asynchronous gemm", "`matrix"}, {done, overwrite}));
}

TEST_F(Protocol, AGemmNeedsBothFences) {
  EXPECT_TRUE(reports(start_gemm(false, true), {"missing fence", "of `matrix`", "proxy fence"}));
  EXPECT_TRUE(reports(start_gemm(true, false), {"missing fence", "`sum`", "wgmma.fence"}));
}

TEST_F(Protocol, RegistersMustBeGivenUpBeforeTheyAreTaken) {
  kernel.threads = 384;
  const auto trade = [&](int producer, int consumer) -> Block {
    return {when(t < 256, {call(GrowRegisters, {consumer})}),
            when(t >= 256, {call(ShrinkRegisters, {producer})})};
  };
  run(trade(40, 232));
  EXPECT_TRUE(reports(trade(40, 240), {"register budget", "from 168 registers to 240"}));
  EXPECT_TRUE(reports(trade(176, 168), {"register budget", "cannot shrink to 176"}));
  kernel.min_blocks = 2;
  EXPECT_TRUE(reports(trade(40, 232), {"register budget", "from 80 registers"}));
}

}  // namespace
}  // namespace tilewright
