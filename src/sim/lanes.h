// Arithmetic on the 32 lanes of a warp at once.
//
// A value takes one register for each 32 bits, low word first. A narrower one is zero-extended,
// or sign-extended if it is a signed integer. Every operation runs in all lanes, active or not, and
// none can trap. A result is undefined where an operand is, or where it divides by zero.
#pragma once

#include "expr/node.h"
#include "sim/hardware.h"

namespace tilewright::sim {

/// Where a warp keeps the value of an expression.
struct Value {
  int index = 0;
  Type type;

  int words() const { return (type.total_bits() + 31) / 32; }
};

/// `out` may be one of the operands, but may not overlap one in any other way.
struct Operands {
  Value out, a, b, c;
};

using LaneOp = void (*)(Register* file, const Operands& operands);

/// Null if there is no such operation on `type`, the type of the operands. The result on a narrow
/// integer has 32 bits, and still needs `wrap`.
LaneOp arithmetic(Op op, Type type);
LaneOp conversion(Type from, Type to);

/// `out` is the low bits of `a`, extended as its own type requires.
void wrap(Register* file, const Operands& operands);
/// `out` is `b` where `a` is true, and `c` elsewhere.
void choose(Register* file, const Operands& operands);

/// Blames an undefined `out` on whatever made its first undefined operand so.
void inherit_origin(Register* file, const Operands& operands);

/// Moves a run of bits in the given lanes. It is whole words, or lies within one word.
void copy_bits(Register* to, int64_t to_bit, const Register* from, int64_t from_bit, int bits,
               Mask lanes);

/// The lanes in which a register is not zero.
Mask truth(const Register& r);
Register broadcast(uint32_t word);

}  // namespace tilewright::sim
