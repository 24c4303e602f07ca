// Tells the right shadow of an instruction's accesses to one operand.
#pragma once

#include "sim/memory.h"

namespace tilewright::sim {

/// Positions and sizes are in bits, and positions count from the start of the operand's storage.
/// It does nothing if the checks are off, or for a tensor that the launch only reads.
class Watcher {
 public:
  Watcher(Warp& warp, const Access& access, Unit unit = Unit::Thread);
  /// For the operands of TMA and wgmma: all shared memory, or the tensor of a map.
  Watcher(Warp& warp, const Stamp& work, std::optional<size_t> map = {});

  bool is_idle() const { return shadow_ == nullptr; }
  void read(int lane, int64_t position, int size) const;
  void write(int lane, int64_t position, int size, const uint8_t* value) const;
  void update(int lane, int64_t position, int size) const;
  /// What atomics have released here.
  Clock& channel(int64_t position) const { return shadow_->channel(start_ + position); }

  std::string operator()(int lane, uint64_t address) const;

 private:
  void watch_global(size_t number);
  Visitor visitor(int lane) const;

  Warp& warp_;
  Stamp stamp_;
  const Access* access_ = nullptr;
  const Code::Global* global_ = nullptr;
  Shadow* shadow_;
  uint64_t start_ = 0;
};

}  // namespace tilewright::sim
