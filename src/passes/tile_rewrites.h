// Rewrites of tile operations that need nothing from the target. Bodies must be simplified.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// A `Parallel` over the indices of `tile`.
Stmt loop_over(const Buffer& tile, FunctionRef<Stmt(const std::vector<Expr>&)> body);

/// A `Parallel` whose body is one store.
const Store* only_store(const Stmt& stmt);

/// Whether `access` reaches each element of its buffer once as `loop` runs.
bool covers(const Parallel& loop, const Expr& access);

/// A gemm onto an accumulator that is known to be zero overwrites it instead.
Block fold_clears(const Block& body, const Context& context);

/// Programs pass results through a shared tile on their way out, to coalesce the stores. Lowering
/// does that better and in less memory, so such a pair of copies becomes one.
Block forward_epilogues(const Block& body, const Context& context);

/// Leaves each reduction between two fragments of its own, with loops that fill the one and drain
/// the other, so that layout repair has only loops to deal with. It comes after `house_fragments`,
/// which might give the three to different threads.
Block isolate_reductions(const Block& body);

}  // namespace tilewright
