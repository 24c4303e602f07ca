// Vector code, and how it names memory.
//
// From `flatten_accesses` on, the operands of an access are its offset alone. A load or an address
// whose type has lanes stands for that many neighbours, and may have two more operands: a mask, and
// then each lane's own distance from the offset. Masked lanes load zero. A `Select` on a mask
// evaluates both its sides. A `Splat` of a load that has a second operand is read at each use.
// A local buffer whose type has lanes is an array of vectors.
#pragma once

#include "cpu/aliasing.h"
#include "ir/walk.h"
#include "target/cpu.h"

namespace tilewright::cpu {

Block flatten_accesses(const Block& body);

inline Expr splat(const Expr& x, int lanes) {
  return x.type().lanes == lanes ? x : make_expr(Op::Splat, x.type().with_lanes(lanes), {x});
}
/// Lane `i` of the result is lane `place(i)` of `a` and `b` together.
Expr shuffle(const Expr& a, const Expr& b, FunctionRef<int(int)> place);
/// `a` and `b` have one type.
inline Expr operate(Op op, const Expr& a, const Expr& b) { return make_expr(op, a.type(), {a, b}); }

/// Appends a `Let` of a new variable to `block`, and gives the variable.
inline Expr bind_new(std::string name, const Expr& value, Block& block, const Loc& loc) {
  Expr var = make_var(std::move(name), value.type());
  block.emplace_back(Let{var, value}, loc);
  return var;
}

/// A store that folds a term into what is there, by an operation whose order does not matter much.
struct Accumulation {
  Op op;
  size_t operand;  ///< Of the stored value: which is the old one.
};

std::optional<Accumulation> as_accumulation(const Store& store);

/// The first trips of `loop`, `lanes` at a time, as far as they fill whole vectors. Nothing if they
/// could tell, or if the body has what vectors cannot do.
std::optional<Block> widen(const For& loop, int lanes, const Place& place, const Loc& loc);

/// Has a short loop of vectors do four trips at once, if it accumulates or stores narrow elements.
/// A total then waits for one operation in four, and a store is of a whole register.
Block interleave_trips(const Block& body, Cpu cpu);

/// Of each nest, widens the loop with which it is estimated to run fastest.
Block vectorize(const Block& body, const Place& start, Cpu cpu, Aliasing aliasing);

int64_t micro_kernels_in(const Call& multiply, Cpu cpu);
/// Writes out each `Multiply` and `Transpose` in vectors.
Block expand_micro_kernels(const Block& body, Cpu cpu);

}  // namespace tilewright::cpu
