#include <cstdio>

#include "sim/barriers.h"
#include "sim/matrix.h"
#include "sim/translator.h"
#include "support/check.h"
#include "support/formats.h"

namespace tilewright::sim {
namespace {

std::string show(const Warp& warp, Value value, int lane) {
  const Type type = value.type;
  if (has(warp.undefined(value), lane)) return "undefined";
  if (type.lanes > 1) return format("{:#x}", warp.bits(value, lane));
  if (type.is_float()) return format("{:f}", decode(type, warp.bits(value, lane)));
  return type == u64 ? format("{}", warp.bits(value, lane))
                     : format("{}", warp.integer(value, lane));
}

/// Lanes that `mask` names must be here, unless they have left the kernel.
void check_members(const Warp& warp, Value mask, std::string_view what) {
  for_each_lane(warp.active, [&](int lane) {
    const auto members = static_cast<Mask>(warp.bits(mask, lane));
    if (!has(members, lane))
      warp.fail(lane, format("{} has a mask that leaves out its own thread", what));
    if (const Mask absent = members & warp.live & ~warp.active; absent != 0) {
      warp.fail(first_lane(absent),
                format("divergence: {} awaits a thread that does not reach it", what));
    }
  });
}

/// A source beyond the lane's own segment of `width` lanes gives the lane's own value.
int source_lane(Intrinsic kind, int lane, int operand, int width) {
  const int first = lane / width * width;
  if (kind == Intrinsic::ShuffleIndex) return first + operand % width;
  if (kind == Intrinsic::ShuffleUp) return lane - operand >= first ? lane - operand : lane;
  const int source = kind == Intrinsic::ShuffleXor ? lane ^ operand : lane + operand;
  return source < first + width ? source : lane;
}

}  // namespace

void Translator::run(const Call& call) {
  using enum Intrinsic;
  switch (call.intrinsic) {
    case Assert:
    case Print: return report(call);
    case Exit: emit([](Warp& warp) { warp.live &= ~warp.active; }); return suspend(0);
    case Move: {
      const int bits = 8 * static_cast<int>(constant(call.args[2]));
      const Value data = read(access(call.args[1], bits), u8.with_lanes(bits / 8));
      return emit(
          [data, to = access(call.args[0], bits)](Warp& warp) { store(warp, to, &warp[data]); });
    }
    case Elect:
      if (const auto out = result_of(call)) {
        emit([out = *out](Warp& warp) {
          warp.require_converged("an election");
          warp[out] = {};
          warp[out].lanes[first_lane(warp.active)] = 1;
        });
      }
      return;
    case SyncWarp:
      return emit([mask = evaluate(call.args[0])](Warp& warp) {
        check_members(warp, mask, "a warp barrier");
      });
    case ShuffleIndex:
    case ShuffleXor:
    case ShuffleUp:
    case ShuffleDown: return shuffle(call);
    case AtomicAdd:
    case AtomicMax:
    case AtomicMin:
    case AtomicAddVector: return atomic(call);
    case Barrier:
    case BarrierAny: return barrier(call);
    case BarrierInit:
    case BarrierArrive:
    case BarrierExpect:
    case BarrierWait: return mbarrier(call);
    case LoadMatrix:
    case StoreMatrix: return move_matrices(call);
    case Mma: return mma(call);
    case CopyAsync: return copy_async(call);
    case CopyArrive: return copy_arrive(call);
    case TmaLoad:
    case TmaStore: return tensor_copy(call);
    case Wgmma: return wgmma(call);
    case CopyCommit:
    case CopyWait:
    case TmaCommit:
    case TmaWaitRead:
    case TmaWait:
    case WgmmaCommit:
    case WgmmaWait:
    case GemmWait: return close_or_await_group(call);
    // Memory here is sequentially consistent, and registers are unlimited.
    case FenceProxy:
    case FenceBarrierInit:
    case WgmmaFence:
    case PinRegisters:
    case PrefetchMap:
    case GrowRegisters:
    case ShrinkRegisters: return;
    case Assume:
    case SyncThreads: internal_error(format("lowering left `{}`", info(call.intrinsic).name));
  }
}

std::optional<Value> Translator::result_of(const Call& call) {
  if (!call.result.defined()) return std::nullopt;
  TILE_CHECK(free_register_ == kept_registers_);
  const Value out = variables_[call.result.get()] = temporary(call.result.type());
  kept_registers_ = free_register_;
  return out;
}

void Translator::report(const Call& call) {
  std::vector<Value> values;
  values.reserve(call.args.size());
  for (const Expr& arg : call.args) values.push_back(evaluate(arg));
  if (call.intrinsic == Intrinsic::Assert) {
    return emit([holds = values[0], text = call.text](Warp& warp) {
      const Mask failed = warp.active & ~warp.decide(holds);
      if (failed != 0) warp.fail(first_lane(failed), "assertion failed: " + text);
    });
  }
  emit([values, text = call.text](Warp& warp) {
    for_each_lane(warp.active, [&](int lane) {
      std::string line = text;
      for (const Value value : values) line += (line.empty() ? "" : " ") + show(warp, value, lane);
      std::puts(line.c_str());
    });
    std::fflush(stdout);
  });
}

void Translator::shuffle(const Call& call) {
  const std::optional<Value> result = result_of(call);
  const Value value = evaluate(call.args[0]);
  const Value operand = evaluate(call.args[1]);
  const Value width = evaluate(call.args[2]);
  const Value mask = evaluate(call.args[3]);
  emit([=, kind = call.intrinsic, out = result ? *result : temporary(value.type)](Warp& warp) {
    check_members(warp, mask, "a shuffle");
    const Mask unusable = warp.undefined(value) | ~warp.active;
    const Mask lost = warp.undefined(operand);
    for_each_lane(warp.active, [&](int lane) {
      const uint64_t lanes = warp.bits(width, lane);
      if (lanes > kLanes || !std::has_single_bit(lanes)) {
        warp.fail(lane, format("the width of a shuffle is a power of two up to 32, not {}", lanes));
      }
      const int source = source_lane(
          kind, lane, static_cast<int>(warp.bits(operand, lane) % kLanes), static_cast<int>(lanes));
      warp.set(out, lane, warp.bits(value, source), has(unusable, source) || has(lost, lane));
    });
  });
}

void Translator::atomic(const Call& call) {
  const std::optional<Value> old = result_of(call);
  Intrinsic kind = call.intrinsic;
  Value value;
  if (kind == Intrinsic::AtomicAddVector) {
    const Type element = call.args[0]->buffer->type;
    const Type all = element.with_lanes(element.lanes * static_cast<int>(constant(call.args[2])));
    value = read(access(call.args[1], all.total_bits()), all);
    kind = Intrinsic::AtomicAdd;
  } else {
    value = evaluate(call.args[1]);
  }
  emit([=, target = access(call.args[0], value.type.total_bits())](Warp& warp) {
    update_atomically(warp, kind, target, value, old);
    if (old && old->type.total_bits() < 32) wrap(warp.file, {*old, *old});
  });
}

void Translator::barrier(const Call& call) {
  const std::optional<Value> result = result_of(call);
  const Value id = evaluate(call.args[0]);
  const Value threads = evaluate(call.args[1]);
  const Value vote = evaluate(call.intrinsic == Intrinsic::BarrierAny ? call.args[2] : false);
  emit([=](Warp& warp) {
    arrive_at_barrier(warp, warp.uniform(id, "the id of a barrier"),
                      warp.uniform(threads, "the thread count of a barrier"),
                      warp.decide(vote) != 0);
  });
  emit([=](Warp& warp) {
    const std::optional<bool> any =
        wait_at_barrier(warp, warp.integer(id, first_lane(warp.active)));
    if (any && result) warp[*result] = broadcast(*any ? 1 : 0);
  });
}

void Translator::mbarrier(const Call& call) {
  const Access barrier = access(call.args[0], 64);
  const Value operand = evaluate(call.args.size() > 1 ? call.args[1] : 0);
  emit([=, kind = call.intrinsic](Warp& warp) {
    if (kind == Intrinsic::BarrierInit) return init_mbarrier(warp, barrier, operand);
    if (kind == Intrinsic::BarrierWait) return wait_at_mbarrier(warp, barrier, operand);
    const Register addresses = find_mbarriers(warp, barrier);
    for_each_lane(warp.active, [&](int lane) {
      signal(warp.block.mbarriers[addresses.lanes[lane]], 1, warp.integer(operand, lane));
    });
    ++warp.grid.changes;
  });
}

void Translator::move_matrices(const Call& call) {
  const int count = static_cast<int>(constant(call.args[2]));
  const bool transpose = constant(call.args[3]) != 0;
  const Access registers = access(call.args[0], 32 * count);
  const Access rows = access(call.args[1], 128);
  emit([=, loads = call.intrinsic == Intrinsic::LoadMatrix](Warp& warp) {
    warp.require_full(loads ? "ldmatrix" : "stmatrix");
    const Register addresses = shared_addresses(warp, rows, kAllLanes >> (kLanes - 8 * count));
    const std::span matrices(registers_at(warp, registers), count);
    loads ? ldmatrix(warp.block.shared, addresses, transpose, matrices)
          : stmatrix(warp.block.shared, addresses, transpose, matrices);
  });
}

void Translator::mma(const Call& call) {
  const MmaTypes types{call.matrix.a, call.matrix.b, call.matrix.accumulator};
  const Access d = access(call.args[0], 4 * types.d.bits);
  const Access a = access(call.args[1], 128);
  const Access b = access(call.args[2], 64);
  emit([=, unit = mma_unit_](Warp& warp) {
    warp.require_full("mma.sync");
    mma_sync(unit, types, registers_at(warp, a), registers_at(warp, b), registers_at(warp, d));
  });
}

}  // namespace tilewright::sim
