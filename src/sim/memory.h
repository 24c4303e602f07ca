// Checked accesses to global, shared and local memory.
#pragma once

#include "ir/intrinsic.h"
#include "sim/machine.h"

namespace tilewright::sim {

/// A load or an address in the program, and how much it covers.
struct Access {
  Buffer buffer;
  int bits = 0;
  /// The storage's first register, its shared address, or the buffer's place in `Code::globals`.
  int base = 0;
  int64_t storage_bits = 0;  ///< This and `shape` are in `Grid::globals` for global memory.
  std::vector<int64_t> shape;
  std::vector<Value> indices;  ///< What was meant.
  Value offset;                ///< What is accessed.
  /// The first bit, for an access to registers that is constant and known to be in bounds.
  std::optional<int64_t> fixed;

  bool moves_data = true;    ///< As one to an mbarrier does not.
  bool meets_wgmma = false;  ///< Some wgmma has the buffer's registers as an operand.

  /// `a_tile[3, 64]`, or an element so many `further` along its row.
  std::string str(const Warp& warp, int lane, int64_t further = 0) const;
};

void report_index(const Warp& warp, int lane, std::string_view buffer,
                  std::span<const int64_t> index, std::span<const int64_t> shape);

/// An addressed tensor starts at null, on which pointers have no arithmetic.
inline uint8_t* byte_at(uint8_t* start, int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<uint8_t*>(reinterpret_cast<uintptr_t>(start) + offset);
}

/// For each lane, in bits from the start of the storage.
using Positions = std::array<int64_t, kLanes>;

/// Checks that the access is defined, in bounds in every dimension, and aligned, in these lanes.
Positions locate(const Warp& warp, const Access& access, Mask lanes);
/// The same, for an instruction that takes shared addresses.
Register shared_addresses(const Warp& warp, const Access& access, Mask lanes);
/// The same, for an instruction that takes whole registers, which all lanes must name alike.
Register* registers_at(const Warp& warp, const Access& access);

void load(Warp& warp, const Access& access, Register* out);
void store(Warp& warp, const Access& access, const Register* value);
/// The address as a number. It is not checked, since nothing is accessed.
void compute_address(const Warp& warp, const Access& access, Value out);

/// Lane after lane, `kind` combines `value` into memory, one element at a time.
void update_atomically(Warp& warp, Intrinsic kind, MemoryOrder order, const Access& access,
                       Value value, std::optional<Value> old);

/// Gives an origin to those of a matrix instruction's results that are undefined and have none:
/// that of an operand in registers, or else the instruction itself.
void blame_operands(Warp& warp, std::span<Register> results,
                    std::initializer_list<std::span<const Register>> operands);

}  // namespace tilewright::sim
