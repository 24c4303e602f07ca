// The asynchronous instructions. Each checks its operands and claims its memory when it is issued,
// and leaves the work for whatever waits for it.
#include <utility>

#include "sim/clusters.h"
#include "sim/matrix.h"
#include "sim/mbarriers.h"
#include "sim/registers.h"
#include "sim/tma.h"
#include "sim/translator.h"
#include "sim/watcher.h"
#include "support/check.h"

namespace tilewright::sim {
namespace {

constexpr int kPieceBits = 8 * TensorCopy::kPiece;

/// `work`, with any fault in it blamed on the instruction that the warp is issuing now.
template <class Work>
std::function<void()> deferred(Warp& warp, Work work) {
  return [&warp, work, issuer = warp.current, lane = first_lane(warp.active)] {
    const Instruction* waiter = std::exchange(warp.current, issuer);
    try {
      work();
    } catch (const Fault& fault) {
      warp.fail(fault.check, lane, fault.what());
    }
    warp.current = waiter;
  };
}

void count_traffic(const Warp& warp, const TensorCopy& copy) {
  std::vector<uint64_t> addresses;
  copy.for_each_piece([&](const TensorCopy::Piece& piece) {
    if (piece.inside > 0)
      addresses.push_back(reinterpret_cast<uintptr_t>(copy.map->base) + piece.offset);
  });
  warp.grid.survey->at(warp.current->loc).add_global(std::move(addresses), TensorCopy::kPiece);
  warp.grid.steps += copy.bytes() / TensorCopy::kPiece;
}

void issue_load(Warp& warp, int lane, const TensorCopy& copy, size_t map, uint32_t address) {
  ThreadBlock& block = *warp.addressed;
  Mbarrier& barrier = block.mbarriers[address];
  const Stamp work = start_transfer(warp, lane, barrier, copy.bytes());
  const Watcher tensor(warp, work, map);
  const Watcher tile(warp, work);
  copy.for_each_piece([&](const TensorCopy::Piece& piece) {
    for (int byte = 0; !tensor.is_idle() && byte < piece.inside; ++byte)
      tensor.read(lane, 8 * (piece.offset + byte), 8);
    tile.write(lane, int64_t{8} * piece.address, kPieceBits, copy.loaded(piece).data());
    block.shared.poison(piece.address, TensorCopy::kPiece);
  });
  const auto land = [&warp, &block, &barrier, copy] {
    copy.perform(block.shared);
    end_transfer(warp, barrier, copy.bytes());
  };
  block.deliveries.push_back({address, deferred(warp, land), warp.current});
}

/// A store reads its tile and writes the tensor at two moments, which are awaited separately.
void issue_store(Warp& warp, int lane, TensorCopy copy, size_t map) {
  SharedMemory& shared = warp.block.shared;
  const Watcher tile(warp, stamp(warp, Unit::StoreRead, 1));
  const Watcher tensor(warp, stamp(warp, Unit::StoreWrite, 1), map);
  copy.for_each_piece([&](const TensorCopy::Piece& piece) {
    tile.read(lane, int64_t{8} * piece.address, kPieceBits);
    if (piece.inside > 0)
      tensor.write(lane, 8 * piece.offset, kPieceBits, &shared.bytes[piece.address]);
  });

  const uint32_t start = copy.address / 1024 * 1024;  // The swizzles repeat after this.
  copy.address -= start;
  const auto staged = std::make_shared<SharedMemory>(copy.end());
  warp.store_reads[lane].issue([&shared, start, staged] {
    std::copy_n(&shared.bytes[start], staged->bytes.size(), staged->bytes.begin());
    std::copy_n(&shared.undefined[start], staged->bytes.size(), staged->undefined.begin());
  });
  warp.store_writes[lane].issue(deferred(warp, [&warp, lane, copy, staged, map] {
    ++warp.grid.changes;
    if (!copy.perform(*staged) || warp.grid.globals[map].is_scratch) return;
    const uint32_t origin = warp.block.stored_origin;
    warp.report_undefined(
        lane, origin != 0 ? origin : warp.blame("a part of the shared tile"),
        format("a part of what is stored to `{}`", warp.code.globals[map].buffer->name));
  }));
}

}  // namespace

void Translator::copy_async(const Call& call) {
  const int bytes = static_cast<int>(constant(call.args[2]));
  TILE_CHECK(bytes == 4 || bytes == 8 || bytes == 16);
  const Value condition = evaluate(call.args[3]);
  const Access to = access(call.args[0], 8 * bytes);
  const Access from = access(call.args[1], 8 * bytes);
  TILE_CHECK(from.buffer->scope == Scope::Global);
  emit([=](Warp& warp) {
    const Mask reading = warp.decide(condition);
    const Register addresses = shared_addresses(warp, to, warp.active);
    const Positions positions = locate(warp, from, reading);
    const Grid::Global& global = warp.grid.globals[from.base];
    const Watcher tensor(warp, from, Unit::Copy);
    const Watcher tile(warp, to, Unit::Copy);
    for_each_lane(warp.active, [&](int lane) {
      static constexpr std::array<uint8_t, 16> kZeros{};
      const uint8_t* source = kZeros.data();
      const uint8_t* flags = kZeros.data();
      if (has(reading, lane)) {
        tensor.read(lane, positions[lane], from.bits);
        source = byte_at(global.data, positions[lane] / 8);
        if (global.undefined != nullptr) flags = global.undefined + positions[lane] / 8;
      }
      const uint32_t address = addresses.lanes[lane];
      tile.write(lane, 8 * (int64_t{address} - to.base), to.bits, source);
      warp.block.shared.poison(address, bytes);
      warp.copies[lane].issue([&shared = warp.block.shared, source, flags, address, bytes] {
        std::copy_n(source, bytes, &shared.bytes[address]);
        std::copy_n(flags, bytes, &shared.undefined[address]);
      });
    });
  });
}

void Translator::copy_arrive(const Call& call) {
  emit([barrier = pointer(call.args[0], 64)](Warp& warp) {
    const Register addresses = find_mbarriers(warp, barrier);
    for_each_lane(warp.active, [&](int lane) {
      const uint32_t address = addresses.lanes[lane];
      expect_arrival(warp, warp.block.mbarriers[address]);
      const auto land = [&warp, lane, address, count = warp.copies[lane].issued(),
                         work = stamp(warp, Unit::Copy, 1U << lane)] {
        warp.copies[lane].finish(count);
        arrive_for(work, warp, warp.block.mbarriers[address]);
      };
      warp.block.deliveries.push_back({address, deferred(warp, land), nullptr});
    });
    ++warp.time;
  });
}

void Translator::tensor_copy(const Call& call) {
  const bool loads = call.intrinsic != Intrinsic::TmaStore;
  const bool casts = call.intrinsic == Intrinsic::TmaMulticast;
  const size_t map = constant(call.args[0]);
  const Access tile = pointer(call.args[1], 128);
  const Access barrier = loads ? pointer(call.args[2], 64) : Access{};
  const Value ranks = evaluate(casts ? call.args[3] : 0);
  std::vector<Value> origin;
  for (const Expr& coordinate : std::span(call.args).subspan(casts ? 4 : (loads ? 3 : 2))) {
    origin.push_back(evaluate(coordinate));
  }
  TILE_CHECK(origin.size() == kernel_.tensor_maps.at(map).box.size());
  code_.globals[map].written |= !loads;
  emit([=](Warp& warp) {
    const Register addresses = shared_addresses(warp, tile, warp.active);
    const Register barriers = loads ? find_mbarriers(warp, barrier) : Register{};
    for (const Value coordinate : origin) warp.require_defined(coordinate, "a TMA coordinate");
    for_each_lane(warp.active, [&](int lane) {
      TensorCopy copy{.direction = loads ? TensorCopy::Load : TensorCopy::Store,
                      .map = &warp.grid.maps[map],
                      .address = addresses.lanes[lane],
                      .undefined = warp.grid.globals[map].undefined};
      for (size_t d = 0; d < origin.size(); ++d)
        copy.origin[d] = static_cast<int32_t>(warp.bits(origin[d], lane));
      if (copy.end() > tile.base + tile.storage_bits / 8) {
        warp.report(Check::Bounds, lane,
                    format("a TMA box at `{}` runs past the buffer", tile.str(warp, lane)));
      }
      copy.check(warp.block.shared);
      if (warp.grid.survey != nullptr) count_traffic(warp, copy);
      if (!loads) return issue_store(warp, lane, copy, map);
      if (!casts) return issue_load(warp, lane, copy, map, barriers.lanes[lane]);
      for_each_lane(static_cast<Mask>(warp.bits(ranks, lane)), [&](int rank) {
        visit(warp, rank, [&] {
          find_mbarriers(warp, barrier);
          issue_load(warp, lane, copy, map, barriers.lanes[lane]);
          // The block that is written to must await the load, which is check enough.
          warp.addressed->visits.erase({warp.block.number, warp.index});
        });
      });
    });
  });
}

void Translator::wgmma(const Call& call) {
  const MatrixForm& form = call.matrix;
  const bool a_in_registers = call.args[1]->op == Op::Address;
  const Access d = access(call.args[0], form.n / 2 * form.accumulator.bits);
  const Access a_registers = a_in_registers ? access(call.args[1], 128) : Access{};
  const Value a_descriptor = evaluate(a_in_registers ? 0 : call.args[1]);
  const Value b_descriptor = evaluate(call.args[2]);
  const Value accumulate = evaluate(call.args[3]);
  emit([=](Warp& warp) {
    warp.require_full("wgmma");
    if (warp.grid.survey != nullptr) return;
    const Wgmma op{
        .types = {form.a, form.b, form.accumulator},
        .n = form.n,
        .a_descriptor = static_cast<uint64_t>(warp.uniform(a_descriptor, "a matrix descriptor")),
        .b_descriptor = static_cast<uint64_t>(warp.uniform(b_descriptor, "a matrix descriptor")),
        .accumulate = warp.uniform(accumulate, "whether a gemm accumulates") != 0,
        .transpose_a = form.a_mn_major,
        .transpose_b = form.b_mn_major};
    const Register* a = a_in_registers ? registers_at(warp, a_registers) : nullptr;
    const std::span sum(registers_at(warp, d), d.bits / 32);
    if (a_in_registers) lend_registers(warp, a_registers, a, 0);
    lend_registers(warp, d, sum.data(), form.n);
    if (const Watcher tiles(warp, stamp(warp, Unit::Gemm, 1)); !tiles.is_idle()) {
      for_each_piece(op, warp.index % 4, a_in_registers,
                     [&](uint32_t address) { tiles.read(0, int64_t{8} * address, kPieceBits); });
    }
    warp.gemms.issue(deferred(warp, [&warp, op, a, sum] {
      sim::wgmma(op, warp.index % 4, warp.block.shared, a, sum.data());
      blame_operands(warp, sum, {std::span(a, a != nullptr ? 4 : 0)});
    }));
  });
}

void Translator::close_or_await_group(const Call& call) {
  using enum Intrinsic;
  const size_t groups = call.args.empty() ? 0 : constant(call.args[0]);
  emit([groups, kind = call.intrinsic](Warp& warp) {
    const int32_t time = warp.time++;
    if (kind == WgmmaCommit) return warp.gemms.commit(time);
    if (kind == WgmmaWait) {
      warp.gemms.wait(groups);
      Stamp done = stamp(warp, Unit::Gemm, 1);
      done.time = warp.gemms.awaited();
      return release(done, warp, warp.known);
    }
    for_each_lane(warp.active, [&](int lane) {
      if (kind == CopyCommit) warp.copies[lane].commit(time);
      if (kind == CopyWait) warp.copies[lane].wait(groups);
      if (kind == TmaCommit) warp.store_reads[lane].commit(time);
      if (kind == TmaCommit) warp.store_writes[lane].commit(time);
      if (kind == TmaWait || kind == TmaWaitRead) warp.store_reads[lane].wait(groups);
      if (kind == TmaWait) warp.store_writes[lane].wait(groups);
    });
  });
}

}  // namespace tilewright::sim
