// The matrix instructions, as one warp sees them: mma.sync, wgmma, ldmatrix and stmatrix.
//
// The positions of elements follow "Warp Level Matrix Multiply-Accumulate Instructions" and its
// warpgroup sequel in the PTX manual. With g = lane / 4, t = lane % 4 and E elements to a register:
//
//   A, register r, element e:   row g + 8 (r % 2),       depth E t + e + 4 E (r / 2)
//   B, register r, element e:   column g,                depth E t + e + 4 E r
//   accumulator, value i:       row g + 8 (i / 2 % 2),   column 8 (i / 4) + 2 t + i % 2
//
// An output is undefined if anything in its row of A or its column of B is.
#pragma once

#include <span>

#include "sim/hardware.h"
#include "sim/tensor_core.h"
#include "support/function_ref.h"

namespace tilewright::sim {

/// `d += a * b` for 16 x 8 outputs and 32 bytes of K: four registers of A and two of B.
void mma_sync(TensorCore::Unit unit, MmaTypes types, const Register* a, const Register* b,
              Register* d);

/// The operands of a wgmma, for 64 x `n` outputs and 32 bytes of K.
struct Wgmma {
  MmaTypes types;
  int n = 8;
  uint64_t a_descriptor = 0;  ///< Unused if A is in registers.
  uint64_t b_descriptor = 0;
  bool accumulate = true;
  bool transpose_a = false;  ///< Whether the operand is MN-major.
  bool transpose_b = false;
  bool negate_a = false;
  bool negate_b = false;
};

/// Computes the 16 rows that belong to `warp`, the warp's place in its warpgroup. `a` is four
/// registers, or null to read A from shared memory.
void wgmma(const Wgmma& op, int warp, const SharedMemory& shared, const Register* a, Register* d);

/// The shared address of each 16 bytes that `wgmma` reads.
void for_each_piece(const Wgmma& op, int warp, bool a_in_registers,
                    FunctionRef<void(uint32_t address)> visit);

/// Moves one 8 x 8 matrix of 16-bit elements per register. Lane 8j + i holds the address of row i
/// of matrix j.
void ldmatrix(const SharedMemory& shared, const Register& addresses, bool transpose,
              std::span<Register> matrices);
void stmatrix(SharedMemory& shared, const Register& addresses, bool transpose,
              std::span<const Register> matrices);

}  // namespace tilewright::sim
