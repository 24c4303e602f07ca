// What TMA needs to know about a tensor.
#pragma once

#include <array>
#include <cstdint>

#include "tilewright/type.h"

namespace tilewright {

/// A tensor in global memory, and the box that one copy moves. Dimension 0 is the contiguous one.
struct TensorMapSpec {
  static constexpr int kMaxRank = 5;

  void* base = nullptr;
  std::array<int64_t, kMaxRank> extents{};
  std::array<int64_t, kMaxRank> stride_bytes{};  ///< The first is not used.
  std::array<int32_t, kMaxRank> box{};
  Type type;
  uint8_t rank = 0;
  uint8_t swizzle_bytes = 16;  ///< 32, 64 or 128; 16 for none.
  bool nan_fill = false;       ///< Whether a load gives NaN outside the tensor, instead of zero.

  friend bool operator==(const TensorMapSpec&, const TensorMapSpec&) = default;
};

/// A device's own encoding of a `TensorMapSpec`, which kernels take by value.
struct alignas(128) EncodedTensorMap {
  std::array<uint64_t, 16> words;
};

}  // namespace tilewright
