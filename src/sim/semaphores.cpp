#include "sim/semaphores.h"

namespace tilewright::sim {
namespace {

/// Lets `change` work on the counts, and keeps their number in memory, where the kernel resets it.
void update(Warp& warp, const Access& semaphore, FunctionRef<void(std::vector<Clock>&)> change) {
  const uint32_t address =
      shared_addresses(warp, semaphore, warp.active).lanes[first_lane(warp.active)];
  uint32_t number = 0;
  std::memcpy(&number, &warp.block.shared.bytes[address], sizeof number);
  std::vector<Clock>& counts = warp.block.semaphores[address];
  if (number == 0) counts.clear();
  change(counts);
  number = counts.size();
  std::memcpy(&warp.block.shared.bytes[address], &number, sizeof number);
}

}  // namespace

void post(Warp& warp, const Access& semaphore) {
  update(warp, semaphore,
         [&](std::vector<Clock>& counts) { release(warp, warp.active, counts.emplace_back()); });
  ++warp.grid.changes;
}

bool take(Warp& warp, const Access& semaphore) {
  update(warp, semaphore, [&](std::vector<Clock>& counts) {
    if (counts.empty()) return void(warp.wait = {Wait::Semaphore});
    warp.known.join(counts.front());
    counts.erase(counts.begin());
    ++warp.grid.changes;
  });
  return warp.wait.kind == Wait::None;
}

}  // namespace tilewright::sim
