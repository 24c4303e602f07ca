// The simulator, on lowered kernels that are written by hand, so that they can be wrong.
#include "sim/simulator.h"

#include <numeric>

#include "harness.h"
#include "ir/walk.h"

namespace tilewright {
namespace {

using enum Intrinsic;

/// A kernel of 64 threads over two tensors of 64 integers: `in`, which counts up, and `out`.
class Simulator : public testing::Test {
 protected:
  Simulator() {
    std::iota(input.data.begin(), input.data.end(), 0);
    kernel.shared = {{tile, 0}, {full, 256}};
    kernel.tensor_maps = {{in, 4, {64}, {}, {64}}, {out, 4, {64}, {}, {64}}};
  }

  static Buffer array(const char* name, Scope scope, int size = 64, Type type = i32) {
    return make_buffer(name, type, scope, {size}, {});
  }
  static Expr at(const Buffer& buffer, const Expr& i) {
    return make_expr(Op::Address, u32, {i, i}, buffer);
  }
  static Expr get(const Buffer& buffer, const Expr& i) {
    return make_expr(Op::Load, buffer->type, {i, i}, buffer);
  }
  static Stmt set(const Buffer& buffer, const Expr& i, const Expr& value, const Loc& loc = {}) {
    return {Store{at(buffer, i), value}, loc};
  }
  static Stmt call(Intrinsic intrinsic, std::vector<Expr> args = {}, const Expr& result = {},
                   const Loc& loc = {}) {
    return make_call(intrinsic, std::move(args), loc, result);
  }
  static Stmt when(const Expr& condition, Block body) {
    return {If{condition, std::move(body)}, {}};
  }
  static Stmt sync(const Loc& loc = {}) { return call(Barrier, {0, 0}, {}, loc); }

  /// Thread 0 starts loading `in` into the tile, and announces `bytes`.
  Block start_load(int bytes) const {
    return {when(t == 0,
                 {call(BarrierInit, {at(full, 0), 1}), call(BarrierExpect, {at(full, 0), bytes}),
                  call(TmaLoad, {0, at(tile, 0), at(full, 0), 0})}),
            sync()};
  }

  void run(Block body, const Block& more = {}) {
    append(body, more);
    kernel.body = std::move(body);
    const Program program{
        .name = "test", .parameters = {{"in", in}, {"out", out}}, .kernels = {kernel}};
    const Signature signature(program);
    Arena arena;
    const std::vector<Argument> arguments{input.view(), output.view()};
    Invocation call = signature.bind(arguments, DeviceId::Host, {}, arena);
    tilewright::run(make_plan(program, signature.symbols()),
                    *sim::make_module(program, signature.symbols(), 90), Device::get({}), call, {},
                    arena);
  }

  testing::AssertionResult reports(const Block& body, const std::vector<std::string>& phrases,
                                   const Block& more = {}) {
    return fails_with<CheckError>([&] { run(body, more); }, phrases);
  }

  const ScopedVariable all_checks{"TILEWRIGHT_CHECK", nullptr};
  const Buffer in = array("in", Scope::Global), out = array("out", Scope::Global);
  const Buffer tile = array("tile", Scope::Shared), full = array("full", Scope::Shared, 1, u64);
  const Expr t = make_var("t"), block = make_var("block");
  Launch kernel{.name = "k",
                .grid = {1},
                .block = {block},
                .threads = 64,
                .thread = t,
                .warp = make_var("warp"),
                .tensors = {in, out},
                .shared_bytes = 264};
  HostTensor<int32_t> input{i32, {64}}, output{i32, {64}};
};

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
  EXPECT_TRUE(reports(with_wait(1), {"undefined value"}));
}

TEST_F(Simulator, CopiesCanReportToAnMbarrier) {
  run({when(t == 0, {call(BarrierInit, {at(full, 0), 64})}), sync(),
       call(CopyAsync, {at(tile, t), at(in, t), 4, true}), call(CopyArrive, {at(full, 0)}),
       call(BarrierWait, {at(full, 0), 0}), set(out, t, get(tile, 63 - t))});
  EXPECT_EQ(output.data[1], 62);
}

TEST_F(Simulator, ATmaLoadLandsOnlyWhenItsPhaseIsAwaited) {
  const auto read_after = [&](int parity) -> Block {
    return {call(BarrierWait, {at(full, 0), parity}), set(out, t, get(tile, t))};
  };
  run(start_load(256), read_after(0));
  EXPECT_EQ(output.data, input.data);
  EXPECT_TRUE(reports(start_load(256), {"undefined value"}, read_after(1)));
  EXPECT_TRUE(reports(start_load(256), {"TMA load in flight"}));
  EXPECT_TRUE(reports(start_load(272), {"deadlock", "warps 0 to 1 wait", "`full[0]`", "16 bytes"},
                      read_after(0)));
}

TEST_F(Simulator, ATmaStoreReadsItsTileOnlyWhenAwaited) {
  const Block start{set(tile, t, t), sync(),
                    when(t == 0, {call(TmaStore, {1, at(tile, 0), 0}), call(TmaCommit)})};
  const Stmt wait = call(TmaWaitRead, {0});
  const Stmt overwrite = when(t == 0, {set(tile, 0, 9)});
  run(start, {wait, overwrite});
  EXPECT_EQ(output.data, input.data);
  run(start, {overwrite, wait});
  EXPECT_EQ(output.data[0], 9);
  EXPECT_TRUE(reports(start, {"may still be reading"}));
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
  const Stmt spin{While{get(out, 0) < 10}, {}};
  const Stmt count = when(t == 0, {call(AtomicAdd, {at(out, 0), 1, 0})});
  EXPECT_TRUE(reports({spin}, {"deadlock", "in a loop that changes nothing"}));
  run({count, spin});
  EXPECT_EQ(output.data[0], 10);
}

}  // namespace
}  // namespace tilewright
