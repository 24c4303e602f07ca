#include "sim/watcher.h"

#include <algorithm>
#include "support/check.h"

namespace tilewright::sim {
namespace {

constexpr int kWidest = 128;

void check_launch_wait(const Warp& warp, const BufferNode& tensor) {
  const int lane = first_lane(warp.active);
  const auto is_over = [&](const Stamp& wait) { return unordered(wait, warp, lane) != wait.lanes; };
  if (std::ranges::any_of(warp.block.launch_waits, is_over)) return;
  warp.report(Check::Race, lane,
              format("`{}` is used before the wait for the previous launch, which uses it too",
                     tensor.name));
}

}  // namespace

Watcher::Watcher(Warp& warp, const Access& access, Unit unit)
    : Watcher(warp, stamp(warp, unit, 1)) {
  access_ = &access;
  start_ = uint64_t{8} * access.base;
  if (access.buffer->scope == Scope::Global) watch_global(access.base);
}

Watcher::Watcher(Warp& warp, const Stamp& work, std::optional<size_t> map)
    : warp_(warp),
      stamp_(work),
      shadow_(warp.grid.finds_races ? &warp.addressed->shadow : nullptr) {
  if (map) watch_global(*map);
}

void Watcher::watch_global(size_t number) {
  Grid& grid = warp_.grid;
  global_ = &warp_.code.globals[number];
  if (global_->is_in_use_before) check_launch_wait(warp_, *global_->buffer);
  shadow_ = grid.finds_races && grid.globals[number].is_watched ? &grid.shadow : nullptr;
  start_ = 8 * reinterpret_cast<uintptr_t>(grid.globals[number].data);
}

Visitor Watcher::visitor(int lane) const {
  Visitor result{warp_, lane, stamp_, *this};
  if (is_per_thread(stamp_.unit)) result.stamp.lanes = 1U << lane;
  return result;
}

void Watcher::read(int lane, int64_t position, int size) const {
  for (int done = 0; !is_idle() && done < size; done += kWidest)
    shadow_->read(visitor(lane), start_ + position + done, std::min(size, kWidest));
}

void Watcher::write(int lane, int64_t position, int size, const uint8_t* value) const {
  for (int done = 0; !is_idle() && done < size; done += kWidest)
    shadow_->write(visitor(lane), start_ + position + done, std::min(size, kWidest),
                   value + done / 8);
}

void Watcher::update(int lane, int64_t position, int size) const {
  for (int done = 0; !is_idle() && done < size; done += kWidest)
    shadow_->update(visitor(lane), start_ + position + done, std::min(size, kWidest));
}

std::string Watcher::operator()(int lane, uint64_t address) const {
  if (access_ == nullptr) {
    return global_ == nullptr
               ? warp_.code.shared_name(address / 8)
               : format("byte {} of `{}`", (address - start_) / 8, global_->buffer->name);
  }
  const int element_bits = access_->buffer->type.total_bits();
  const int64_t further =
      static_cast<int64_t>(address - start_) / element_bits - warp_.integer(access_->offset, lane);
  return format("`{}`", access_->str(warp_, lane, further));
}

}  // namespace tilewright::sim
