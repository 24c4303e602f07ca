// The tensor memory accelerator: copies of a box between a tensor and shared memory.
#pragma once

#include "runtime/tensor_map.h"
#include "sim/hardware.h"
#include "support/function_ref.h"

namespace tilewright::sim {

/// Throws a `Fault` for a map that the driver would refuse to encode.
void check_tensor_map(const TensorMapSpec& map);

struct TensorCopy {
  enum Direction { Load, Store, Add };
  /// TMA moves, swizzles and clips stores in units of this many bytes.
  static constexpr int kPiece = 16;
  struct Piece {
    uint32_t address;
    int64_t offset;  ///< In the tensor, in bytes.
    int inside;      ///< How many of its bytes are within the tensor.
  };

  Direction direction = Load;
  const TensorMapSpec* map = nullptr;
  std::array<int32_t, TensorMapSpec::kMaxRank> origin{};  ///< Dimension 0 first.
  uint32_t address = 0;                                   ///< Of the tile in shared memory.
  uint8_t* undefined = nullptr;  ///< A flag for each byte of the tensor, if it has them.

  /// What a load takes off its barrier's count: the whole box, even where it overhangs.
  int bytes() const;
  /// The shared address just past the tile.
  uint32_t end() const;
  /// Throws a `Fault` if the copy may not be issued.
  void check(const SharedMemory& shared) const;
  void for_each_piece(FunctionRef<void(const Piece&)> visit) const;
  /// What a load puts in a piece.
  std::array<uint8_t, kPiece> loaded(const Piece& piece) const;
  /// Moves the data. Returns whether anything undefined was written to the tensor.
  bool perform(SharedMemory& shared) const;
};

}  // namespace tilewright::sim
