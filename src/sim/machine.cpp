#include "sim/machine.h"

#include <algorithm>

#include "support/check.h"

namespace tilewright::sim {

void Groups::wait(size_t groups) {
  if (ends_.size() <= groups) return;
  const auto kept = ends_.end() - static_cast<ptrdiff_t>(groups);
  finish(kept[-1]);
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
      index(index),
      registers(grid.initial_registers),
      file(&registers[grid.code->constants.size()]),
      live(kAllLanes >> std::max(0, kLanes * (index + 1) - grid.code->threads)),
      active(live),
      saved(grid.code->masks) {
  for (int lane = 0; lane < kLanes; ++lane) file[Code::kThread].lanes[lane] = kLanes * index + lane;
  file[Code::kWarp] = broadcast(index);
  for (int d = 0; d < 3; ++d) file[Code::kBlock + d] = broadcast(block.index[d]);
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
  require_defined(undefined(value), what);
  const int64_t first = integer(value, first_lane(active));
  for_each_lane(active, [&](int lane) {
    if (integer(value, lane) == first) return;
    fail(lane, format("{} differs within a warp: {} and {}", what, first, integer(value, lane)));
  });
  return first;
}

Mask Warp::decide(Value condition) const {
  require_defined(undefined(condition), "a condition");
  return truth((*this)[condition]) & active;
}

void Warp::require_defined(Mask undefined, std::string_view use) const {
  if ((undefined & active) == 0 || !grid.reports_undefined) return;
  fail(first_lane(undefined & active),
       format("undefined value: {} comes from memory that nothing has written, or from a division "
              "by zero",
              use));
}

void Warp::require_converged(std::string_view what) const {
  if (active == live) return;
  fail(first_lane(live & ~active),
       format("divergence: {} is reached by only some threads of a warp", what));
}

void Warp::require_full(std::string_view what) const {
  if (active == kAllLanes) return;
  fail(first_lane(~active), format("divergence: {} needs all 32 threads of a warp", what));
}

void Warp::fail(int lane, std::string_view message) const {
  throw CheckError(current->loc, format("{} (thread {} of {} in `{}`)", message,
                                        kLanes * index + lane, block.str(), grid.code->name));
}

ThreadBlock::ThreadBlock(Grid& grid, int64_t number)
    : grid(grid),
      index{number % grid.extents[0], number / grid.extents[0] % grid.extents[1],
            number / grid.extents[0] / grid.extents[1]},
      shared(grid.code->shared_bytes),
      live_warps((grid.code->threads + kLanes - 1) / kLanes) {
  for (int w = 0; w < live_warps; ++w) warps.push_back(std::make_unique<Warp>(*this, w));
  // A missing barrier shows only if the warp that should have waited runs first.
  if (number % 2 == 1) std::ranges::reverse(warps);
}

std::string ThreadBlock::str() const {
  return format("block ({}, {}, {})", index[0], index[1], index[2]);
}

}  // namespace tilewright::sim
