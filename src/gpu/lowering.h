// What the lowerings of the collective operations share.
#pragma once

#include "passes/context.h"

namespace tilewright {

class Lowering {
 public:
  Lowering(Launch& kernel, const Context& context, const FragmentLayouts& layouts,
           bool stage_epilogues);

  const Context& context() const { return context_; }
  const Launch& kernel() const { return kernel_; }
  std::vector<TensorMap>& tensor_maps() { return kernel_.tensor_maps; }
  const Layout& layout(const Buffer& fragment) const { return layouts_.at(storage(fragment)); }
  /// The local buffer that holds a thread's part of a fragment.
  Buffer registers(const Buffer& fragment);
  /// The register that holds the element of a fragment which `access` names, in whoever holds it.
  Expr in_registers(const Expr& access);
  Block in_registers(const Block& block);

  /// Whether results may leave through a staging tile of each warp, by TMA.
  bool stages_epilogues() const { return stage_epilogues_; }
  /// Whether the kernel only stores boxes to `tensor` that lie apart, and so need no order.
  bool is_stored_apart(const Buffer& tensor) const { return !entangled_.contains(storage(tensor)); }
  /// Those of them that no loop of the program stores to again.
  std::set<Buffer> stored_once() const;
  /// The least range that holds all the threads that multiply.
  ThreadRange multipliers() const { return multipliers_; }
  /// Two tiles of 16 rows for each of their warps. All epilogues use the same memory.
  Buffer staging(Type type, int width_bytes, const Loc& loc);
  bool has_staging() const { return !staging_.empty(); }

  int next_loop_number() { return loops_++; }

 private:
  Launch& kernel_;
  const Context& context_;
  const FragmentLayouts& layouts_;
  bool stage_epilogues_;
  ThreadRange multipliers_;
  std::map<Buffer, Buffer> registers_;
  std::set<Buffer> entangled_;
  std::set<Buffer> touched_in_loops_;
  std::map<int, Buffer> staging_;
  int loops_ = 0;
};

// Each gives what a thread at `place` does. Accesses keep their logical indices.

Block lower_parallel(const Stmt& stmt, const Place& place, Lowering& lowering);
Block lower_gemm(const Gemm& gemm, const Place& place, Lowering& lowering, const Loc& loc);
Block lower_gemm_wait(const Call& wait, Lowering& lowering, const Loc& loc);
Block lower_reduce(const Reduce& reduce, const Place& place, Lowering& lowering, const Loc& loc);

/// The iterations of `loop` in `count` of a thread's slots from `first`, which is a multiple of it.
Block run_slots(const Parallel& loop, const Layout& layout, const Expr& first, int64_t count,
                const Place& place, Lowering& lowering, const Loc& loc);
/// The same by ldmatrix or stmatrix, if the loop is a copy that suits one.
std::optional<Block> move_matrices(const Parallel& loop, const Layout& layout, const Expr& first,
                                   int64_t count, const Place& place, Lowering& lowering,
                                   const Loc& loc);
/// A store of an accumulator to global memory through the staging tiles, if TMA can take it.
std::optional<Block> store_by_warps(const Stmt& stmt, const Place& place, Lowering& lowering);

/// Runs `body` in one of the threads at `place`, always the same one.
Block in_one_thread(Block body, const Place& place, const Context& context, const Loc& loc);
/// Runs `body` in one lane of the warp.
Block in_one_lane(Block body, const Loc& loc);

/// Replaces the collective operations and fragments of the kernel, and fills in
/// `context.stored_once`.
void lower_collectives(Launch& kernel, Context& context, const FragmentLayouts& layouts,
                       bool stage_epilogues);

}  // namespace tilewright
