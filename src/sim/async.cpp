// The asynchronous instructions. Each checks its operands when it is issued, and leaves the work
// for whatever waits for it, so that a missing wait shows as a wrong or an undefined value.
#include <utility>

#include "sim/barriers.h"
#include "sim/matrix.h"
#include "sim/tma.h"
#include "sim/translator.h"
#include "support/check.h"

namespace tilewright::sim {
namespace {

/// `work`, with any fault in it blamed on the instruction that the warp is issuing now.
template <class Work>
std::function<void()> deferred(Warp& warp, Work work) {
  return [&warp, work, issuer = warp.current] {
    const Instruction* waiter = std::exchange(warp.current, issuer);
    work();
    warp.current = waiter;
  };
}

void issue_load(Warp& warp, const TensorCopy& copy, uint32_t barrier) {
  ThreadBlock& block = warp.block;
  copy.poison(block.shared);
  const auto land = [&block, copy, barrier] {
    copy.perform(block.shared);
    signal(block.mbarriers[barrier], 0, -copy.bytes());
  };
  block.deliveries.push_back({barrier, land, warp.current});
}

/// A store reads its tile and writes the tensor at two moments, which are awaited separately.
void issue_store(Warp& warp, int lane, TensorCopy copy, const std::string& tile) {
  const uint32_t start = copy.address / 1024 * 1024;  // The swizzles repeat after this.
  copy.address -= start;
  const auto staged = std::make_shared<SharedMemory>(copy.end());
  warp.store_reads[lane].issue([&shared = warp.block.shared, start, staged] {
    std::copy_n(&shared.bytes[start], staged->bytes.size(), staged->bytes.begin());
    std::copy_n(&shared.undefined[start], staged->bytes.size(), staged->undefined.begin());
  });
  warp.store_writes[lane].issue(deferred(warp, [&warp, lane, copy, staged, tile] {
    ++warp.grid.changes;
    if (!copy.perform(*staged) || !warp.grid.reports_undefined) return;
    warp.fail(lane,
              format("undefined value: a part of `{}` that nothing has written is stored", tile));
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
    for_each_lane(warp.active, [&](int lane) {
      static constexpr std::array<uint8_t, 16> kZeros{};
      const uint8_t* source = has(reading, lane)
                                  ? warp.grid.globals[from.base].data + positions[lane] / 8
                                  : kZeros.data();
      const uint32_t address = addresses.lanes[lane];
      warp.block.shared.poison(address, bytes);
      warp.copies[lane].issue([&shared = warp.block.shared, source, address, bytes] {
        std::copy_n(source, bytes, &shared.bytes[address]);
        std::fill_n(&shared.undefined[address], bytes, 0);
      });
    });
  });
}

void Translator::copy_arrive(const Call& call) {
  emit([barrier = access(call.args[0], 64)](Warp& warp) {
    const Register addresses = find_mbarriers(warp, barrier);
    for_each_lane(warp.active, [&](int lane) {
      const uint32_t address = addresses.lanes[lane];
      const auto land = [&warp, lane, address, count = warp.copies[lane].issued()] {
        warp.copies[lane].finish(count);
        signal(warp.block.mbarriers[address], 1, 0);
      };
      warp.block.deliveries.push_back({address, land, nullptr});
    });
  });
}

void Translator::tensor_copy(const Call& call) {
  const bool loads = call.intrinsic == Intrinsic::TmaLoad;
  const size_t map = constant(call.args[0]);
  const Access tile = access(call.args[1], 128);
  const Access barrier = loads ? access(call.args[2], 64) : Access{};
  std::vector<Value> origin;
  for (const Expr& coordinate : std::span(call.args).subspan(loads ? 3 : 2)) {
    origin.push_back(evaluate(coordinate));
  }
  TILE_CHECK(origin.size() == kernel_.tensor_maps.at(map).box.size());

  emit([=](Warp& warp) {
    const Register addresses = shared_addresses(warp, tile, warp.active);
    const Register barriers = loads ? find_mbarriers(warp, barrier) : Register{};
    for (const Value coordinate : origin)
      warp.require_defined(warp.undefined(coordinate), "a TMA coordinate");
    for_each_lane(warp.active, [&](int lane) {
      TensorCopy copy{loads ? TensorCopy::Load : TensorCopy::Store, &warp.grid.maps[map]};
      copy.address = addresses.lanes[lane];
      for (size_t d = 0; d < origin.size(); ++d)
        copy.origin[d] = static_cast<int32_t>(warp.bits(origin[d], lane));
      copy.check(warp.block.shared);
      if (copy.end() > tile.base + tile.storage_bits / 8) {
        warp.fail(lane, format("out of bounds: a TMA box at `{}` runs past the buffer",
                               tile.str(warp, lane)));
      }
      loads ? issue_load(warp, copy, barriers.lanes[lane])
            : issue_store(warp, lane, copy, tile.buffer->name);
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
    const Wgmma op{
        .types = {form.a, form.b, form.accumulator},
        .n = form.n,
        .a_descriptor = static_cast<uint64_t>(warp.uniform(a_descriptor, "a matrix descriptor")),
        .b_descriptor = static_cast<uint64_t>(warp.uniform(b_descriptor, "a matrix descriptor")),
        .accumulate = warp.uniform(accumulate, "whether a gemm accumulates") != 0,
        .transpose_a = form.a_mn_major,
        .transpose_b = form.b_mn_major};
    const Register* a = a_in_registers ? registers_at(warp, a_registers) : nullptr;
    warp.gemms.issue(deferred(warp, [&warp, op, a, d = registers_at(warp, d)] {
      sim::wgmma(op, warp.index % 4, warp.block.shared, a, d);
    }));
  });
}

void Translator::close_or_await_group(const Call& call) {
  using enum Intrinsic;
  const size_t groups = call.args.empty() ? 0 : constant(call.args[0]);
  emit([groups, kind = call.intrinsic](Warp& warp) {
    if (kind == WgmmaCommit) return warp.gemms.commit();
    if (kind == WgmmaWait || kind == GemmWait) return warp.gemms.wait(groups);
    for_each_lane(warp.active, [&](int lane) {
      if (kind == CopyCommit) warp.copies[lane].commit();
      if (kind == CopyWait) warp.copies[lane].wait(groups);
      if (kind == TmaCommit) warp.store_reads[lane].commit();
      if (kind == TmaCommit) warp.store_writes[lane].commit();
      if (kind == TmaWait || kind == TmaWaitRead) warp.store_reads[lane].wait(groups);
      if (kind == TmaWait) warp.store_writes[lane].wait(groups);
    });
  });
}

}  // namespace tilewright::sim
