// The tensor memory accelerator: copies of a box between a tensor and shared memory.
#pragma once

#include "runtime/tensor_map.h"
#include "sim/hardware.h"

namespace tilewright::sim {

/// Throws a `Fault` for a map that the driver would refuse to encode.
void check_tensor_map(const TensorMapSpec& map);

struct TensorCopy {
  enum Direction { Load, Store, Add };

  Direction direction = Load;
  const TensorMapSpec* map = nullptr;
  std::array<int32_t, TensorMapSpec::kMaxRank> origin{};  ///< Dimension 0 first.
  uint32_t address = 0;                                   ///< Of the tile in shared memory.

  /// What a load takes off its barrier's count: the whole box, even where it overhangs.
  int bytes() const;
  /// The shared address just past the tile.
  uint32_t end() const;
  /// Throws a `Fault` if the copy may not be issued.
  void check(const SharedMemory& shared) const;
  /// Makes the tile undefined, as it is while a load is under way.
  void poison(SharedMemory& shared) const;
  /// Moves the data. Returns whether anything undefined was written to the tensor.
  bool perform(SharedMemory& shared) const;
};

}  // namespace tilewright::sim
