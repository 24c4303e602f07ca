// What each operation of an expression means, written as plainly as possible.
#pragma once

#include "expr/node.h"

namespace tilewright::fuzz {

/// The language leaves the result open, so there is nothing to compare it with.
struct Unspecified {};

/// The value of an expression. Its type says which member counts.
struct Number {
  int64_t integer = 0;
  double real = 0;
};

/// Element `position` of an array of `type`.
Number read_element(Type type, const uint8_t* array, int64_t position);
void write_element(Type type, uint8_t* array, int64_t position, Number value);

/// What the overflow of an `i32` or `i64` does: it is open in a program, but wraps in a machine.
enum class Overflow : uint8_t { Unspecified, Wraps };

/// `leaf` gives the values of variables and loads. Throws `Unspecified` on a division by zero.
Number evaluate(const Expr& e, FunctionRef<Number(const Expr&)> leaf, Overflow overflow = {});

Number convert(Number value, Type from, Type to);
Number operate(Op op, Type type, Number a, Number b, Overflow overflow = {});

}  // namespace tilewright::fuzz
