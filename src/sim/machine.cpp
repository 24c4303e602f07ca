#include "sim/machine.h"

#include <algorithm>

#include "support/check.h"

namespace tilewright::sim {
namespace {

constexpr int64_t kPostponedSteps = 2'000'000;

/// The compiler gives each thread all that the launch bounds allow (PTX, "setmaxnreg").
int registers_at_launch(const Code& code) {
  return std::min(65536 / (code.threads * std::max(code.min_blocks, 1)) / 8 * 8, 248);
}

}  // namespace

void Groups::wait(size_t groups) {
  if (ends_.size() <= groups) return;
  const auto kept = ends_.end() - static_cast<ptrdiff_t>(groups);
  awaited_ = kept[-1];
  finish(awaited_.count);
  ends_.erase(ends_.begin(), kept);
}

void Groups::finish(size_t count) {
  auto work = pending_.begin();
  for (; finished_ < count; ++finished_) (*work++)();
  pending_.erase(pending_.begin(), work);
}

Warp::Warp(ThreadBlock& block, int index)
    : block(block),
      grid(block.grid),
      code(*grid.code),
      index(index),
      addressed(&block),
      registers(grid.initial_registers),
      file(&registers[code.constants.size()]),
      live(kAllLanes >> std::max(0, kLanes * (index + 1) - code.threads)),
      active(live),
      saved(code.masks),
      known{Clock::Times(code.agents.count() + code.agents.fenced())},
      register_uses(code.agents.size(Unit::Gemm) > 0 ? code.registers : 0),
      register_budget(registers_at_launch(code)) {
  for (int lane = 0; lane < kLanes; ++lane) file[Code::kThread].lanes[lane] = kLanes * index + lane;
  file[Code::kWarp] = broadcast(index);
  for (int d = 0; d < 3; ++d) file[Code::kBlock + d] = broadcast(grid.block_index(block.number)[d]);
}

void Warp::set(Value value, int lane, uint64_t bits, bool undefined) const {
  for (int word = 0; word < value.words(); ++word, bits >>= 32) {
    Register& r = file[value.index + word];
    r.lanes[lane] = static_cast<uint32_t>(bits);
    for (int byte = 0; byte < 4; ++byte) r.mark(lane, byte, undefined);
  }
}

Mask Warp::undefined(Value value) const {
  Mask lanes = 0;
  for (int word = 0; word < value.words(); ++word)
    lanes |= file[value.index + word].any_undefined();
  return lanes;
}

int64_t Warp::uniform(Value value, std::string_view what) const {
  require_defined(value, what);
  const int64_t first = integer(value, first_lane(active));
  for_each_lane(active, [&](int lane) {
    if (integer(value, lane) == first) return;
    fail(Check::Divergence, lane,
         format("{} differs within a warp: {} and {}", what, first, integer(value, lane)));
  });
  return first;
}

Mask Warp::decide(Value condition) const {
  require_defined(condition, "a condition");
  return truth((*this)[condition]) & active;
}

const Groups& Warp::groups(Unit unit, int lane) const {
  if (unit == Unit::Copy) return copies[lane];
  return unit == Unit::StoreRead ? store_reads[lane] : store_writes[lane];
}

uint32_t Warp::blame(std::string what) const {
  block.undefined_reads[site() + 1] = std::move(what);
  return site() + 1;
}

void Warp::require_defined(Value value, std::string_view use) const {
  const Mask lanes = undefined(value) & active;
  if (lanes != 0) report_undefined(first_lane(lanes), (*this)[value].origin, use);
}

void Warp::report_undefined(int lane, uint32_t origin, std::string_view use) const {
  if (grid.postponed || !wants(Check::Undefined)) return;
  CheckError found = finding(
      Check::Undefined, lane,
      format("{} comes from {}", use,
             origin != 0 ? "memory that nothing has written"
                         : "a division by zero, or a shuffle from a thread that takes no part"));
  if (const auto read = block.undefined_reads.find(origin); read != block.undefined_reads.end()) {
    found = std::move(found).note(code.loc(origin - 1),
                                  format("{} holds no value when it is read here", read->second));
  } else if (const Buffer local = origin != 0 ? code.instructions[origin - 1].allocates : nullptr) {
    found = std::move(found).note(
        code.loc(origin - 1),
        format("`{}` is allocated here, and read before it is written", local->name));
  }
  if (!grid.policy.is_fatal(Check::Undefined)) return grid.policy.report(Check::Undefined, found);
  grid.postponed = found;
  grid.last_step = grid.steps + kPostponedSteps;
}

void Warp::require_converged(std::string_view what) const {
  if (active == live) return;
  report(Check::Divergence, first_lane(live & ~active),
         format("{} is reached by only some threads of a warp", what));
}

void Warp::require_full(std::string_view what) const {
  if (active == kAllLanes) return;
  fail(Check::Divergence, first_lane(~active), format("{} needs all 32 threads of a warp", what));
}

CheckError Warp::finding(Check check, int lane, std::string_view message) const {
  return make_finding(check, current->loc,
                      format("{} ({} of {} in `{}`)", message,
                             code.thread_name(kLanes * index + lane), block.str(), code.name));
}

void Warp::report(Check check, int lane, std::string_view message) const {
  if (wants(check)) grid.policy.report(check, finding(check, lane, message));
}

void Warp::fail(Check check, int lane, std::string_view message) const {
  throw finding(check, lane, message);
}

ThreadBlock::ThreadBlock(Cluster& cluster, Grid& grid, int64_t number)
    : cluster(cluster),
      grid(grid),
      number(number),
      shared(grid.code->shared_bytes),
      live_warps((grid.code->threads + kLanes - 1) / kLanes) {
  for (int w = 0; w < live_warps; ++w) warps.push_back(std::make_unique<Warp>(*this, w));
  // With the checks off, a missing barrier shows only if the warp that should wait runs first.
  if (number % 2 == 1) std::ranges::reverse(warps);
}

Cluster::Cluster(Grid& grid, int64_t first) {
  for (int rank = 0; rank < grid.code->cluster_size(); ++rank)
    blocks.push_back(std::make_unique<ThreadBlock>(*this, grid, first + rank));
}

int Cluster::live_warps() const {
  int total = 0;
  for (const auto& block : blocks) total += block->live_warps;
  return total;
}

}  // namespace tilewright::sim
