// Walking and rewriting statements.
#pragma once

#include <set>

#include "expr/facts.h"
#include "ir/stmt.h"

namespace tilewright {

/// Lets `std::visit` take one lambda for each kind of statement.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

// One statement's own parts. The variables that it binds are not among its expressions.

void for_each_block(const Stmt& stmt, FunctionRef<void(const Block&)> visit);
void for_each_expr(const Stmt& stmt, FunctionRef<void(const Expr&)> visit);
Stmt map_blocks(const Stmt& stmt, FunctionRef<Block(const Block&)> replace);
Stmt map_exprs(const Stmt& stmt, FunctionRef<Expr(const Expr&)> replace);

/// What holds where a statement stands.
struct Place {
  Facts facts;
  Expr thread;
  ThreadRange threads;
  bool in_parallel = false;  ///< Or in a thread's share of any collective operation.
  int loops = 0;             ///< Of the program's own, around any such operation.

  /// The thread's position among those that run here.
  Expr rank() const { return thread - threads.begin; }
  /// The place at the start of `inner`, one of the blocks of `stmt`.
  Place inside(const Stmt& stmt, const Block& inner) const;
  /// Moves on to the statement after `stmt`.
  void pass(const Stmt& stmt);
};

// Whole trees.

/// Outer statements come before the ones in them.
void walk(const Stmt& stmt, FunctionRef<void(const Stmt&)> visit);
void walk(const Block& block, FunctionRef<void(const Stmt&)> visit);
void walk(const Block& block, const Place& start,
          FunctionRef<void(const Stmt&, const Place&)> visit);
bool any_stmt(const Block& block, FunctionRef<bool(const Stmt&)> test);
template <class Kind>
bool contains(const Block& block) {
  return any_stmt(block, [](const Stmt& stmt) { return stmt.as<Kind>() != nullptr; });
}
bool is_call(const Stmt& stmt, Intrinsic intrinsic);
bool is_any(const Stmt& stmt, std::initializer_list<Intrinsic> intrinsics);
bool calls(const Block& block, Intrinsic intrinsic);
bool is_collective(const Stmt& stmt);
/// Whether the statement hands a thread's whole part of a fragment to an instruction or a function.
bool lends_registers(const Stmt& stmt);
/// Whether a `Jump` in `block` acts on the loop around it.
bool jumps_out(const Block& block);
bool uses(const Block& block, const Expr& var);
/// The variables that `body` binds and the buffers that it allocates, at any depth.
std::set<const void*> bound_in(const Block& body);
/// Whether `test` holds of any node of any expression.
bool any_node(const Block& block, FunctionRef<bool(const Expr&)> test);

/// What stands in a statement's place; nothing means the statement itself.
using Replacement = std::optional<Block>;
/// Inner statements are replaced first.
Block rewrite(const Block& block, FunctionRef<Replacement(const Stmt&)> replace);
Block rewrite(const Block& block, const Place& start,
              FunctionRef<Replacement(const Stmt&, const Place&)> replace);
/// Passes every node of every expression through `replace`, operands first.
Block rewrite_exprs(const Block& block, FunctionRef<Expr(const Expr&)> replace);
Block substitute(const Block& block, const std::vector<Binding>& bindings);
/// Puts `replace(buffer)`, which has the same shape, wherever a buffer is named.
Block replace_buffers(const Block& block, FunctionRef<Buffer(const Buffer&)> replace);

/// Puts `other`, which holds the same bits, in the place of a storage and under its views.
Block replace_storage(const Block& block, const Buffer& old, const Buffer& other);

/// Gives accesses one more index, in front. `widen` gives nothing for a buffer that stays as it is.
struct LeadingIndex {
  Buffer buffer;
  Expr index;
};
Block add_leading_index(const Block& block,
                        FunctionRef<std::optional<LeadingIndex>(const Buffer&)> widen);

// What statements touch.

struct Access {
  Expr element;  ///< A load or an address. Of a gemm's or a reduction's operand, its corner.
  bool reads = false;
  bool writes = false;
  bool atomic = false;

  const Buffer& buffer() const { return element->buffer; }
};

/// In order of execution. The statements in `stmt` are left out.
void for_each_own_access(const Stmt& stmt, FunctionRef<void(const Access&)> visit);
std::vector<Access> accesses(const Block& block);

/// Storages, not views. The order of these sets differs from run to run: only test membership.
struct Effects {
  std::set<Buffer> reads;
  std::set<Buffer> writes;

  bool touches(const Buffer& buffer) const;
  /// Whether exchanging the two could change what either sees.
  bool conflicts_with(const Effects& other) const;
};
Effects effects(const Block& block);
/// The storages that `block` touches, in order of first use.
std::vector<Buffer> storages(const Block& block);

}  // namespace tilewright
