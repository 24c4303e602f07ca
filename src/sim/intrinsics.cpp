#include <cstdio>

#include "sim/barriers.h"
#include "sim/clusters.h"
#include "sim/matrix.h"
#include "sim/mbarriers.h"
#include "sim/registers.h"
#include "sim/semaphores.h"
#include "sim/translator.h"
#include "sim/watcher.h"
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

/// Lanes that `mask` names must be here, unless they have left the kernel. It orders their
/// accesses.
void meet(Warp& warp, Value mask, std::string_view what) {
  for_each_lane(warp.active, [&](int lane) {
    const auto members = static_cast<Mask>(warp.bits(mask, lane));
    if (!has(members, lane))
      warp.report(Check::Divergence, lane,
                  format("{} has a mask that leaves out its own thread", what));
    if (const Mask absent = members & warp.live & ~warp.active; absent != 0) {
      warp.report(Check::Divergence, first_lane(absent),
                  format("{} awaits a thread that does not reach it", what));
    }
  });
  synchronize(warp, warp.active);
}

/// A source beyond the lane's own segment of `width` lanes gives the lane's own value.
int source_lane(Intrinsic kind, int lane, int operand, int width) {
  const int first = lane / width * width;
  if (kind == Intrinsic::ShuffleIndex) return first + operand % width;
  if (kind == Intrinsic::ShuffleUp) return lane - operand >= first ? lane - operand : lane;
  const int source = kind == Intrinsic::ShuffleXor ? lane ^ operand : lane + operand;
  return source < first + width ? source : lane;
}

int64_t combine(Reduction kind, int64_t a, int64_t b) {
  if (kind == Reduction::BitAnd) return a & b;
  if (kind == Reduction::BitOr) return a | b;
  if (kind == Reduction::BitXor) return a ^ b;
  if (kind == Reduction::Sum || kind == Reduction::AbsSum) return a + b;
  return kind == Reduction::Min ? std::min(a, b) : std::max(a, b);
}

}  // namespace

void Translator::run(const Call& call) {
  using enum Intrinsic;
  switch (call.intrinsic) {
    case Assert:
    case ReportIndex:
    case Print: return report(call);
    case Exit:
      emit([](Warp& warp) {
        synchronize(warp, warp.active);
        warp.live &= ~warp.active;
      });
      return suspend(0);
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
      return emit(
          [mask = evaluate(call.args[0])](Warp& warp) { meet(warp, mask, "a warp barrier"); });
    case ShuffleIndex:
    case ShuffleXor:
    case ShuffleUp:
    case ShuffleDown: return shuffle(call);
    case Ballot:
    case Match: return vote(call);
    case WarpReduce: return reduce(call);
    case AtomicAdd:
    case AtomicMax:
    case AtomicOr:
    case AtomicSwap:
    case AtomicMin:
    case AtomicAddVector: return atomic(call);
    case Barrier:
    case BarrierSignal:
    case BarrierAny: return barrier(call);
    case BarrierInit:
    case BarrierArrive:
    case BarrierExpect:
    case BarrierAddBytes:
    case BarrierTest:
    case BarrierWait: return mbarrier(call);
    case Post:
    case Take: return semaphore(call);
    case RemoteArrive:
    case RemoteLoad:
    case RemoteSend:
    case RemoteStore: return remote(call);
    case ClusterArrive: return emit(arrive_in_cluster);
    case ClusterWait: return emit(wait_in_cluster);
    case Foreign:
      result_of(call);
      return emit([name = call.text](Warp&) {
        throw Fault(format("`{}` is CUDA code, which only a GPU runs", name));
      });
    case LoadMatrix:
    case StoreMatrix: return move_matrices(call);
    case Mma: return mma(call);
    case CopyAsync: return copy_async(call);
    case CopyArrive: return copy_arrive(call);
    case TmaLoad:
    case TmaMulticast:
    case TmaStore: return tensor_copy(call);
    case Wgmma: return wgmma(call);
    case CopyCommit:
    case CopyWait:
    case TmaCommit:
    case TmaWaitRead:
    case TmaWait:
    case WgmmaCommit:
    case WgmmaWait: return close_or_await_group(call);
    case FenceProxy:
      return emit([](Warp& warp) {
        fence_mbarriers(warp);
        fence_proxy(warp);
      });
    case FenceBarrierInit: return emit(fence_mbarriers);
    case WgmmaFence: return emit([](Warp& warp) { ++warp.gemm_fences; });
    case GrowRegisters:
    case ShrinkRegisters:
      return emit([budget = static_cast<int>(constant(call.args[0])),
                   grows = call.intrinsic == GrowRegisters](Warp& warp) {
        set_register_budget(warp, budget, grows);
      });
    case ClaimElement:
    case EndClaims: return claim(call);
    case AwaitPrevious:
      return emit([](Warp& warp) {
        warp.block.launch_waits.push_back(stamp(warp, Unit::Thread, warp.active));
      });
    // Launches run one after another, and there is no cache.
    case AllowNext:
    case RereadThread:
    case Prefetch:
    case PrefetchMap:
    case PinRegisters: return;
    case Assume:
    case CopiesLanded:
    case GemmWait:
    case CompareSwap:
    case Await:
    case FreeRegisters:
    case StreamStore:
    case Transpose:
    case Multiply:
    case SetFlag:
    case WaitFlag:
    case SyncRole:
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
      if (failed != 0) warp.report(Check::Assertion, first_lane(failed), text);
    });
  }
  if (call.intrinsic == Intrinsic::ReportIndex) {
    return emit([values, name = call.text](Warp& warp) {
      const int lane = first_lane(warp.active);
      std::vector<int64_t> numbers;
      for (const Value value : values) numbers.push_back(warp.integer(value, lane));
      const size_t rank = numbers.size() / 2;
      report_index(warp, lane, name, std::span(numbers).first(rank), std::span(numbers).last(rank));
    });
  }
  emit([values, text = call.text](Warp& warp) {
    if (warp.grid.survey != nullptr) return;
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
    meet(warp, mask, "a shuffle");
    const Mask unusable = warp.undefined(value) | ~warp.active;
    const Mask lost = warp.undefined(operand);
    for_each_lane(warp.active, [&](int lane) {
      const uint64_t lanes = warp.bits(width, lane);
      if (lanes > kLanes || !std::has_single_bit(lanes)) {
        warp.fail(Check::Instruction, lane,
                  format("the width of a shuffle is a power of two up to 32, not {}", lanes));
      }
      const int source = source_lane(
          kind, lane, static_cast<int>(warp.bits(operand, lane) % kLanes), static_cast<int>(lanes));
      warp.set(out, lane, warp.bits(value, source), has(unusable, source) || has(lost, lane));
    });
    warp[out].origin = warp.undefined(value) != 0 ? warp[value].origin : 0;
  });
}

void Translator::vote(const Call& call) {
  const std::optional<Value> result = result_of(call);
  const Value value = evaluate(call.args[0]);
  const Value mask = evaluate(call.args[1]);
  emit([=, matches = call.intrinsic == Intrinsic::Match](Warp& warp) {
    meet(warp, mask, "a vote");
    if (!result) return;
    for_each_lane(warp.active, [&](int lane) {
      const Mask voters = static_cast<Mask>(warp.bits(mask, lane)) & warp.active;
      Mask ayes = 0;
      for_each_lane(voters, [&](int other) {
        if (warp.bits(value, other) == (matches ? warp.bits(value, lane) : 1)) ayes |= 1U << other;
      });
      warp.set(*result, lane, ayes, (warp.undefined(value) & voters) != 0);
    });
    warp[*result].origin = warp[value].origin;
  });
}

void Translator::reduce(const Call& call) {
  const std::optional<Value> result = result_of(call);
  const Value value = evaluate(call.args[0]);
  const Value everyone = evaluate(make_int(u32, -1));
  emit([=, kind = static_cast<Reduction>(constant(call.args[1]))](Warp& warp) {
    meet(warp, everyone, "a warp's reduction");
    if (!result) return;
    std::optional<int64_t> total;
    for_each_lane(warp.active, [&](int lane) {
      const int64_t term = warp.integer(value, lane);
      total = total ? combine(kind, *total, term) : term;
    });
    const bool is_undefined = (warp.undefined(value) & warp.active) != 0;
    for_each_lane(warp.active, [&](int lane) {
      warp.set(*result, lane, static_cast<uint32_t>(*total), is_undefined);
    });
    warp[*result].origin = warp[value].origin;
  });
}

void Translator::remote(const Call& call) {
  const std::optional<Value> result = result_of(call);
  const Value rank = evaluate(call.args[1]);
  if (call.intrinsic == Intrinsic::RemoteArrive) {
    return emit([rank, barrier = pointer(call.args[0], 64), none = evaluate(0)](Warp& warp) {
      visit_each(warp, rank, [&] { arrive_at_mbarrier(warp, barrier, none, true); });
    });
  }
  if (call.intrinsic == Intrinsic::RemoteSend) {
    const int bits = call.args[2].type().total_bits();
    return emit([rank, to = access(call.args[0], bits), value = evaluate(call.args[2]),
                 barrier = pointer(call.args[3], 64)](Warp& warp) {
      visit_each(warp, rank, [&] {
        store(warp, to, &warp[value]);
        count_stored_bytes(warp, barrier, to.bits / 8);
      });
    });
  }
  const Type type = call.args[0]->buffer->type;
  const Access element = access(call.args[0], type.total_bits());
  if (call.intrinsic == Intrinsic::RemoteStore) {
    return emit([=, value = evaluate(call.args[2])](Warp& warp) {
      visit_each(warp, rank, [&] { store(warp, element, &warp[value]); });
    });
  }
  emit([=, part = temporary(type)](Warp& warp) {
    visit_each(warp, rank, [&] {
      load(warp, element, &warp[part]);
      if (result) copy_bits(&warp[*result], 0, &warp[part], 0, 32 * part.words(), warp.active);
    });
    if (result && type.total_bits() < 32) wrap(warp.file, {*result, *result});
  });
}

void Translator::atomic(const Call& call) {
  const std::optional<Value> old = result_of(call);
  Intrinsic kind = call.intrinsic;
  MemoryOrder order = MemoryOrder::Relaxed;
  Value value;
  if (kind == Intrinsic::AtomicAddVector) {
    const Type element = call.args[0]->buffer->type;
    const Type all = element.with_lanes(element.lanes * static_cast<int>(constant(call.args[2])));
    value = read(access(call.args[1], all.total_bits()), all);
    kind = Intrinsic::AtomicAdd;
  } else {
    value = evaluate(call.args[1]);
    order = static_cast<MemoryOrder>(constant(call.args[2]));
  }
  emit([=, target = access(call.args[0], value.type.total_bits())](Warp& warp) {
    update_atomically(warp, kind, order, target, value, old);
    if (old && old->type.total_bits() < 32) wrap(warp.file, {*old, *old});
  });
}

void Translator::barrier(const Call& call) {
  const std::optional<Value> result = result_of(call);
  const Value id = evaluate(call.args[0]);
  const Value threads = evaluate(call.args[1]);
  const Value vote = evaluate(call.intrinsic == Intrinsic::BarrierAny ? call.args[2] : false);
  const bool waits = call.intrinsic != Intrinsic::BarrierSignal;
  emit([=](Warp& warp) {
    arrive_at_barrier(warp, warp.uniform(id, "the id of a barrier"),
                      warp.uniform(threads, "the thread count of a barrier"),
                      warp.decide(vote) != 0, waits);
  });
  if (!waits) return;
  emit([=](Warp& warp) {
    const std::optional<bool> any =
        wait_at_barrier(warp, warp.integer(id, first_lane(warp.active)));
    if (any && result) warp[*result] = broadcast(*any ? 1 : 0);
  });
}

void Translator::mbarrier(const Call& call) {
  const std::optional<Value> result = result_of(call);
  const Access barrier = pointer(call.args[0], 64);
  const Value operand = evaluate(call.args.size() > 1 ? call.args[1] : 0);
  emit([=, kind = call.intrinsic](Warp& warp) {
    if (kind == Intrinsic::BarrierInit) return init_mbarrier(warp, barrier, operand);
    if (kind == Intrinsic::BarrierWait) return wait_at_mbarrier(warp, barrier, operand);
    if (kind != Intrinsic::BarrierTest)
      return arrive_at_mbarrier(warp, barrier, operand, kind != Intrinsic::BarrierAddBytes);
    const Mask over = test_mbarrier(warp, barrier, operand);
    for_each_lane(result ? warp.active : 0,
                  [&](int lane) { warp.set(*result, lane, has(over, lane) ? 1 : 0, false); });
  });
}

void Translator::semaphore(const Call& call) {
  emit([count = pointer(call.args[0], 32), posts = call.intrinsic == Intrinsic::Post,
        number = evaluate(indices(call.args[0]).back()), from = call.text](Warp& warp) {
    if (posts) return post(warp, count);
    if (take(warp, count)) return;
    warp.lacks = format("for flag {} from {}", warp.integer(number, first_lane(warp.active)), from);
  });
}

void Translator::move_matrices(const Call& call) {
  const int count = static_cast<int>(constant(call.args[2]));
  const bool transpose = constant(call.args[3]) != 0;
  const Access registers = access(call.args[0], 32 * count);
  const Access rows = access(call.args[1], 128);
  emit([=, loads = call.intrinsic == Intrinsic::LoadMatrix](Warp& warp) {
    warp.require_full(loads ? "ldmatrix" : "stmatrix");
    const Mask pointing = kAllLanes >> (kLanes - 8 * count);
    const Register addresses = shared_addresses(warp, rows, pointing);
    const std::span matrices(registers_at(warp, registers), count);
    touch_registers(warp, registers, 32 * (matrices.data() - warp.file - registers.base), loads);
    SharedMemory& shared = warp.block.shared;
    loads ? ldmatrix(shared, addresses, transpose, matrices)
          : stmatrix(shared, addresses, transpose, matrices);
    if (loads) blame_operands(warp, matrices, {});
    for (const Register& matrix : matrices) {
      if (!loads && matrix.any_undefined() != 0) warp.block.stored_origin = matrix.origin;
    }
    const Watcher watcher(warp, rows);
    for_each_lane(pointing, [&](int lane) {
      const int64_t position = 8 * (int64_t{addresses.lanes[lane]} - rows.base);
      loads ? watcher.read(lane, position, rows.bits)
            : watcher.write(lane, position, rows.bits, &shared.bytes[addresses.lanes[lane]]);
    });
  });
}

void Translator::mma(const Call& call) {
  const MmaTypes types{call.matrix.a, call.matrix.b, call.matrix.accumulator};
  const Access d = access(call.args[0], 4 * types.d.bits);
  const Access a = access(call.args[1], 128);
  const Access b = access(call.args[2], 64);
  emit([=, unit = mma_unit_](Warp& warp) {
    warp.require_full("mma.sync");
    if (warp.grid.survey != nullptr) return;
    const std::span left(registers_at(warp, a), 4);
    const std::span right(registers_at(warp, b), 2);
    const std::span sum(registers_at(warp, d), d.bits / 32);
    touch_registers(warp, a, 32 * (left.data() - warp.file - a.base), false);
    touch_registers(warp, d, 32 * (sum.data() - warp.file - d.base), true);
    mma_sync(unit, types, left.data(), right.data(), sum.data());
    blame_operands(warp, sum, {left, right});
  });
}

void Translator::claim(const Call& call) {
  const int64_t loop = constant(call.args[0]);
  if (call.intrinsic == Intrinsic::EndClaims) {
    return emit([loop, warps = static_cast<int>(constant(call.args[1]))](Warp& warp) {
      warp.block.claims.end(warp, loop, warps);
    });
  }
  ClaimOperands operands{.loop = loop,
                         .storage = constant(call.args[1]),
                         .kind = static_cast<Claim>(constant(call.args[2])),
                         .position = evaluate(call.args[3]),
                         .value = evaluate(call.args[4]),
                         .iteration = evaluate(call.args[5]),
                         .buffer = call.text};
  const size_t rank = constant(call.args[6]);
  for (const Expr& arg : std::span(call.args).subspan(7)) {
    (operands.indices.size() < rank ? operands.indices : operands.extents).push_back(evaluate(arg));
  }
  emit([operands](Warp& warp) { warp.block.claims.add(warp, operands); });
}

}  // namespace tilewright::sim
