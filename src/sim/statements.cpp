#include <numeric>
#include <utility>

#include "ir/walk.h"
#include "sim/registers.h"
#include "sim/scheduler.h"
#include "sim/translator.h"
#include "support/check.h"

namespace tilewright::sim {
namespace {

Agents count_agents(const Launch& kernel) {
  const int warps = (kernel.threads + kLanes - 1) / kLanes;
  std::set<Buffer> mbarriers;
  std::array<int, 6> sizes{kLanes * warps};
  const auto size = [&](Unit unit) -> int& { return sizes[static_cast<size_t>(unit)]; };
  walk(kernel.body, [&](const Stmt& stmt) {
    using enum Intrinsic;
    if (is_call(stmt, CopyAsync) || is_call(stmt, CopyArrive)) size(Unit::Copy) = kLanes * warps;
    if (is_call(stmt, TmaStore)) size(Unit::StoreRead) = size(Unit::StoreWrite) = kLanes * warps;
    if (is_call(stmt, Wgmma) || is_call(stmt, WgmmaWait)) size(Unit::Gemm) = warps;
    if (!is_call(stmt, BarrierInit)) return;
    const Buffer& array = storage(stmt.as<Call>()->args[0]->buffer);
    if (mbarriers.insert(array).second)
      size(Unit::TensorLoad) += static_cast<int>(array->bytes() / 8);
  });
  Agents agents;
  std::partial_sum(sizes.begin(), sizes.end(), agents.starts.begin() + 1);
  return agents;
}

}  // namespace

Code Translator::translate(const Launch& kernel, const Symbols& symbols, int sm) {
  Translator translator(kernel, symbols, sm);
  translator.region([&] { translator.run(kernel.body); });
  return std::move(translator.code_);
}

Translator::Translator(const Launch& kernel, const Symbols& symbols, int sm)
    : kernel_(kernel),
      symbols_(symbols),
      mma_unit_(sm < 90 ? TensorCore::Unit::AmpereMma : TensorCore::Unit::HopperMma),
      written_(effects(kernel.body).writes),
      code_{kernel.name,        kernel.threads,       kernel.min_blocks,
            kernel.cooperative, kernel.cluster,       kernel.shared_bytes,
            kernel.shared,      count_agents(kernel), kernel.units},
      loc_(kernel.loc) {
  for (size_t map = 0; map < kernel.tensor_maps.size(); ++map)
    add_global(kernel.tensor_maps[map].tensor, map);
  walk(kernel.body, [&](const Stmt& stmt) {
    if (!is_call(stmt, Intrinsic::Wgmma)) return;
    for (const Expr& arg : stmt.as<Call>()->args) {
      if (arg->op == Op::Address) wgmma_operands_.insert(storage(arg->buffer));
    }
  });
  variables_[kernel.thread.get()] = {Code::kThread, i32};
  variables_[kernel.warp.get()] = {Code::kWarp, i32};
  for (size_t d = 0; d < kernel.block.size(); ++d) {
    TILE_CHECK(kernel.block[d].type() == i32);
    variables_[kernel.block[d].get()] = {Code::kBlock + static_cast<int>(d), i32};
  }
  for (const auto& [buffer, offset_bytes] : kernel.shared) {
    TILE_CHECK(offset_bytes >= 0 && offset_bytes + buffer->bytes() <= kernel.shared_bytes);
    bases_[buffer.get()] = static_cast<int>(offset_bytes);
  }
}

void Translator::run(const Block& block) {
  const Loc outer = loc_;
  const int outer_free = free_register_;
  const int outer_kept = kept_registers_;
  for (const Stmt& stmt : block) {
    loc_ = stmt.loc().known() ? stmt.loc() : outer;
    kept_registers_ = free_register_;
    std::visit(
        [&](const auto& kind) {
          using Kind = std::remove_cvref_t<decltype(kind)>;
          if constexpr (std::is_same_v<Kind, Parallel> || std::is_same_v<Kind, Gemm> ||
                        std::is_same_v<Kind, Reduce>) {
            internal_error("a collective operation has reached the simulator");
          } else {
            run(kind);
          }
        },
        stmt->kind);
    free_register_ = kept_registers_;
  }
  loc_ = outer;
  free_register_ = outer_free;
  kept_registers_ = outer_kept;
}

void Translator::run(const Let& let) {
  variables_[let.var.get()] = keep(let.value);
  kept_registers_ = free_register_;
}

void Translator::run(const Allocate& allocate) {
  const int64_t words = (allocate.buffer->bytes() + 3) / 4;
  const int base = bases_[allocate.buffer.get()] = reserve(words);
  kept_registers_ = free_register_;
  Register poison = broadcast(kPoison * 0x01010101U);
  poison.undefined.fill(kAllLanes);
  poison.origin = code_.instructions.size() + 1;
  const Access all{.buffer = allocate.buffer,
                   .bits = static_cast<int>(32 * words),
                   .base = base,
                   .meets_wgmma = wgmma_operands_.contains(allocate.buffer)};
  emit([=](Warp& warp) {
    touch_registers(warp, all, 0, true);
    std::fill_n(warp.file + base, words, poison);
  });
  code_.instructions.back().allocates = allocate.buffer;
}

void Translator::run(const Store& store) {
  const Value value = evaluate(store.value);
  emit([value, to = access(store.target, value.type.total_bits())](Warp& warp) {
    sim::store(warp, to, &warp[value]);
  });
}

void Translator::run(const If& branch) {
  const auto taken = [condition = evaluate(branch.condition)](Warp& warp) {
    const Mask lanes = warp.decide(condition);
    return std::pair(lanes, warp.active & ~lanes);
  };
  this->branch(
      taken, [&] { run(branch.then_body); }, [&] { run(branch.else_body); });
}

void Translator::run(const Role& role) {
  const auto taken = [threads = role.threads](Warp& warp) {
    Mask lanes = 0;
    for_each_lane(warp.active, [&](int lane) {
      if (threads.contains({kLanes * warp.index + lane, 1})) lanes |= 1U << lane;
    });
    return std::pair(lanes, Mask{0});
  };
  branch(
      taken, [&] { run(role.body); }, [] {});
}

void Translator::run(const For& loop) {
  const Value extent = convert(keep(loop.extent), loop.var.type());
  const Value counter = variables_[loop.var.get()] = temporary(loop.var.type());
  const Value zero = literal(counter.type, 0);
  const Operands increment{counter, counter, literal(counter.type, 1)};
  emit([=](Warp& warp) { std::copy_n(&warp[zero], zero.words(), &warp[counter]); });
  this->loop(
      [&] { return apply(arithmetic(Op::Lt, counter.type), boolean, counter, extent); }, loop.body,
      [=, add = arithmetic(Op::Add, counter.type)](Warp& warp) { add(warp.file, increment); });
}

void Translator::run(const While& loop) {
  this->loop([&] { return evaluate(loop.condition); }, loop.body, count_trip);
}

void Translator::run(const Jump& jump) { suspend(jump.leaves ? loop_mask_ : loop_mask_ + 1); }

void Translator::branch(std::function<std::pair<Mask, Mask>(Warp&)> taken,
                        FunctionRef<void()> first, FunctionRef<void()> second) {
  const int outer = free_mask_;
  const int others = outer + 1;
  code_.masks = std::max(code_.masks, free_mask_ += 2);
  region([&] {
    emit([=](Warp& warp) {
      warp.saved[outer] = warp.active;
      std::tie(warp.active, warp.saved[others]) = taken(warp);
    });
    first();
  });
  region([&] {
    emit([=](Warp& warp) { warp.active = warp.saved[others]; });
    second();
  });
  emit([=](Warp& warp) { warp.active = warp.saved[outer]; });
  free_mask_ = outer;
}

void Translator::loop(FunctionRef<Value()> condition, const Block& body, Step advance) {
  const int outer = free_mask_;
  const int inside = outer + 1;
  const int outer_loop = std::exchange(loop_mask_, inside);
  code_.masks = std::max(code_.masks, free_mask_ += 2);
  emit([=](Warp& warp) { warp.saved[outer] = warp.active; });
  region([&] {
    const int head = new_label();
    place(head);
    emit([inside, holds = condition()](Warp& warp) {
      warp.saved[inside] = warp.active = warp.decide(holds);
    });
    region([&] { run(body); });
    emit([=](Warp& warp) {
      warp.active = warp.saved[inside];
      warp.next = warp.grid.code->labels[head];
      if (warp.active != 0) advance(warp);
    });
  });
  emit([=](Warp& warp) { warp.active = warp.saved[outer]; });
  free_mask_ = outer;
  loop_mask_ = outer_loop;
}

void Translator::suspend(int first_mask) {
  emit([first_mask, end = free_mask_](Warp& warp) {
    for (int mask = first_mask; mask < end; ++mask) warp.saved[mask] &= ~warp.active;
    warp.active = 0;
  });
}

void Translator::region(FunctionRef<void()> body) {
  const int outer = std::exchange(rejoin_, new_label());
  body();
  place(std::exchange(rejoin_, outer));
}

int Translator::new_label() {
  code_.labels.push_back(0);
  return static_cast<int>(code_.labels.size()) - 1;
}

}  // namespace tilewright::sim
