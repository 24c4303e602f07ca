// Lowered kernels that are written by hand, so that they can be wrong.
#pragma once

#include <numeric>

#include "harness.h"
#include "ir/walk.h"
#include "sim/simulator.h"

namespace tilewright {

/// A kernel of 64 threads over two tensors of 64 integers: `in`, which counts up, and `out`.
class LoweredKernel : public testing::Test {
 protected:
  LoweredKernel() {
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
  static Stmt sync(const Loc& loc = {}) { return call(Intrinsic::Barrier, {0, 0}, {}, loc); }

  /// Thread 0 starts loading `in` into the tile, and announces `bytes`.
  Block start_load(int bytes) const {
    using enum Intrinsic;
    return {when(t == 0, {call(BarrierInit, {at(full, 0), 1}), call(FenceBarrierInit),
                          call(BarrierExpect, {at(full, 0), bytes}),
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
                    *sim::make_module(program, signature.symbols(), {}), Device::get({}), call, {},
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

}  // namespace tilewright
