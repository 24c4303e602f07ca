// What an expression is made of, and the ways to take one apart.
#pragma once

#include <span>
#include <vector>

#include "expr/buffer.h"
#include "support/function_ref.h"

namespace tilewright {

/// Both operands of a binary operation have one type. Integers wrap, except that an overflow of
/// `i32` or `i64` is undefined. Once lowered, arithmetic is never on a float narrower than 32 bits
/// nor on an integer narrower than 8: those are only moved, selected, cast and reinterpreted.
/// The exceptions are `Fma`, `Min` and `Max` on a packed pair of `f16` or `bf16`.
enum class Op : uint8_t {
  Const,
  Var,
  /// `args` are an index for each dimension of `buffer`. Lowering appends the offset of the
  /// element from the start of the storage, counted in the buffer's elements, swizzle included.
  /// From then on the offset alone decides what is read; the indices say what was meant.
  Load,
  /// Names an element as `Load` does, for a store or an intrinsic. As a value it is the byte
  /// address: a `u32` in shared memory, a `u64` in global memory. Registers have no such value.
  Address,
  Cast,  ///< From a float to an integer it saturates at 32 or 64 bits, then wraps; NaN gives 0.
  Reinterpret,
  Pack,  ///< Casts two `f32` to the lanes of a packed type, the first to the low bits.
  Add,
  Sub,
  Mul,
  Div,  ///< Floats only.
  FloorDiv,
  FloorMod,
  TruncDiv,
  TruncMod,
  Min,
  Max,
  And,  ///< Bitwise; between booleans, the second is evaluated only if the first does not decide.
  Or,
  Xor,
  Shl,
  Shr,
  Eq,
  Ne,
  Lt,
  Le,
  Not,  ///< Bitwise, or logical on a boolean.
  Neg,
  Abs,
  Popcount,
  PermuteBytes,  ///< As `permute_bytes`, on `u32`. No digit of the selector is over 7.
  DotU8I8,       ///< As `dot_bytes`, with the sum first.
  LookUpBytes,   ///< As `look_up_bytes`: four indices below 16, and the table as four constants.
  Select,        ///< Evaluates only the chosen side.
  Fma,
  Exp,
  Exp2,
  Log,
  Log2,
  Log1p,
  Sqrt,
  Rsqrt,
  Tanh,
  Sin,
  Cos,
  Erf,
  Pow,
  Floor,
  Ceil,
  Trunc,
  Round,
  CopySign,
  /// Rounded as IEEE 754 says, even under fast math. Lowering makes them `Div` and `Sqrt`.
  ExactDiv,
  ExactSqrt,
  /// The hardware's `.approx.ftz` forms, on `f32`.
  FastExp2,
  FastLog2,
  FastRcp,
  FastRsqrt,
  FastSqrt,

  // Only in code that is lowered for a CPU, where a type's lanes are those of a vector register.
  Splat,        ///< A scalar in every lane.
  LaneNumbers,  ///< 0, 1, 2...
  FirstLane,
  AnyLane,  ///< Of booleans.
  Shuffle,  ///< Two vectors, then for each lane a constant: its place in both together.
  Concat,   ///< Vectors of narrow elements that together fill a register. It is only ever stored.
  /// The first operand, plus the products of the elements that the other two hold in each 32 bits.
  DotBf16,
  DotI16,
  DotI8,
  /// Of bytes below 128 with signed ones: each half of 32 bits gets the sum of its two products.
  DotPairs,
  AddHalves,  ///< The halves of 32 bits wrap apart.
};

std::string_view op_name(Op op);
/// A `PermuteBytes` in simpler operations.
Expr by_shifts(const Expr& permutation);
/// A `LookUpBytes` by `PermuteBytes`.
Expr by_permutations(const Expr& lookup);

struct ExprNode {
  Op op;
  Type type;
  /// A load is part of the statement that evaluates it: an expression that has one is never
  /// moved past a store, and never becomes a fact.
  bool has_load = false;
  int size = 1;       ///< Nodes in the tree; one that is shared counts each time.
  uint64_t hash = 0;  ///< Equal for expressions that are the `same`. It never decides an order.
  std::vector<Expr> args;
  int64_t integer = 0;       ///< Of a constant: its value. Of a variable: its order of creation.
  double real = 0;           ///< Of a float constant; `constant_bits` rounds it to the type.
  mutable std::string name;  ///< Of a variable, for people only.
  Buffer buffer;
};

/// Builds a node as it is, with no promotion and no folding.
Expr make_expr(Op op, Type type, std::vector<Expr> args, Buffer buffer = nullptr);
Expr make_var(std::string name, Type type = i32);
Expr make_int(Type type, int64_t value);   ///< Wraps `value` to the type.
Expr make_float(Type type, double value);  ///< Rounds `value` to the type.
Expr make_zero(Type type);
Expr make_load(const Buffer& buffer, std::vector<Expr> indices);
Expr make_address(const Buffer& buffer, std::vector<Expr> indices);
/// The same element as a load or an address, given either.
Expr load_of(const Expr& access);
Expr address_of(const Expr& access);
/// `e` with other operands, folded if they allow it.
Expr with_args(const Expr& e, std::vector<Expr> args);
/// `op` on operands that already have the right types, folded if they allow it.
Expr fold(Op op, Type type, std::vector<Expr> args);

inline bool is_access(const Expr& e) { return e->op == Op::Load || e->op == Op::Address; }
inline std::span<const Expr> indices(const Expr& access) {
  return {access->args.data(), access->buffer->shape.size()};
}
inline bool has_offset(const Expr& access) { return access->args.size() > indices(access).size(); }
inline const Expr& offset(const Expr& lowered_access) { return lowered_access->args.back(); }

inline bool is_const(const Expr& e, int64_t value) { return e.as_int() == value; }
/// Of an integer operation on two values of `type`; nothing if it is not one, or is undefined.
std::optional<int64_t> apply(Op op, Type type, int64_t a, int64_t b);
int64_t wrap(Type type, int64_t value);
/// The bits of a constant of any type, zero-extended.
uint64_t constant_bits(const Expr& constant);
/// The value of an integer expression that has to be constant.
int64_t constant(const Expr& e);

/// Structural equality and order. Variables and buffers are equal only to themselves.
bool same(const Expr& a, const Expr& b);
int compare(const Expr& a, const Expr& b);

/// Calls `visit` on every node, operands first.
void for_each_node(const Expr& e, FunctionRef<void(const Expr&)> visit);
bool any_node(const Expr& e, FunctionRef<bool(const Expr&)> test);
bool uses(const Expr& e, const Expr& var);
/// Whether `e` may be written out at each use. The limit keeps chains of bindings from exploding.
bool is_small(const Expr& e);
/// Rebuilds `e` from the leaves up, passing each rebuilt node through `replace`.
Expr rewrite(const Expr& e, FunctionRef<Expr(const Expr&)> replace);

struct Binding {
  Expr var;
  Expr value;
};
Expr substitute(const Expr& e, const std::vector<Binding>& bindings);

std::vector<Expr> to_exprs(const std::vector<int64_t>& values);
Expr product(std::span<const Expr> factors);
/// The row-major position of an index in a shape, and the index at a position.
Expr flatten(std::span<const Expr> index, std::span<const Expr> shape);
std::vector<Expr> unflatten(const Expr& position, std::span<const Expr> shape);

}  // namespace tilewright
