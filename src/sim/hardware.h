// The storage that the models of single instructions work on.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "sim/checks.h"

namespace tilewright::sim {

inline constexpr int kLanes = 32;

/// A bit for each lane of a warp.
using Mask = uint32_t;
inline constexpr Mask kAllLanes = ~Mask{0};

constexpr bool has(Mask mask, int lane) { return (mask >> lane & 1) != 0; }

constexpr int first_lane(Mask mask) { return std::countr_zero(mask); }

template <class Visit>
void for_each_lane(Mask mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(first_lane(mask));
}

/// What storage holds before it is written: a NaN in every float format that has one.
inline constexpr uint8_t kPoison = 0xFF;

/// One 32-bit register of each thread in a warp.
struct alignas(16) Register {
  std::array<uint32_t, kLanes> lanes;
  /// For each of the four bytes, the lanes in which it comes from storage that nothing wrote.
  std::array<Mask, 4> undefined;
  /// If something is undefined: one more than the number of the instruction to blame, or 0.
  uint32_t origin = 0;

  Mask any_undefined() const { return undefined[0] | undefined[1] | undefined[2] | undefined[3]; }
  /// Makes one byte of one lane defined or not.
  void mark(int lane, int byte, bool is_undefined) {
    undefined[byte] = (undefined[byte] & ~(Mask{1} << lane)) | static_cast<Mask>(is_undefined)
                                                                   << lane;
  }

  friend bool operator==(const Register&, const Register&) = default;
};

/// A block's shared memory. Addresses count from a base aligned to 1024 bytes.
struct SharedMemory {
  std::vector<uint8_t> bytes;
  std::vector<uint8_t> undefined;  ///< 1 for each byte that comes from storage that nothing wrote.

  explicit SharedMemory(size_t size) : bytes(size, kPoison), undefined(size, 1) {}

  void poison(size_t address, size_t size) {
    std::memset(&bytes[address], kPoison, size);
    std::memset(&undefined[address], 1, size);
  }
};

/// An instruction that the hardware would refuse or get wrong. Whoever executed it knows the
/// source line and the thread, and reports a `CheckError`.
struct Fault : std::runtime_error {
  Fault(Check check, const std::string& message) : runtime_error(message), check(check) {}
  explicit Fault(const std::string& message) : Fault(Check::Instruction, message) {}

  Check check;
};

/// Where TMA and wgmma find a shared byte under a swizzle that is `width` bytes wide (16 for none).
constexpr uint32_t swizzled(uint32_t address, uint32_t width) {
  return address ^ ((address >> 3) & (width - 16));
}

}  // namespace tilewright::sim
