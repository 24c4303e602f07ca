// Hopper's kernel for the forward pass, and what its roles share.
//
// One warp draws jobs, posts them to the others, and loads their tiles by TMA. One or two
// warpgroups multiply. Between them, *rewriters* turn an FP8 cache into what the tensor cores take.
#pragma once

#include "ops/attention/forward.h"
#include "ops/turn.h"

namespace tilewright::ops {

struct RingAttentionRecipe {
  ForwardForm form;
  int rows = 128;  ///< Or 64.

  bool is_fp8() const { return form.q.bits == 8; }
  /// Whether keys and values are widened to the queries' type.
  bool widens() const { return form.q != form.kv; }
  int consumers() const { return 2 * rows; }
  int rewriters() const;
  /// The columns of the tiles.
  int width() const;
  int value_width() const;
  int keys() const;  ///< In a step.
  /// The keys that one TMA load brings.
  int box() const;
  bool stores_by_tma() const { return rows == 128 && !form.is_split; }

  Kernel build() const;
  bool operator==(const RingAttentionRecipe&) const = default;
};

/// Tiles that pass from one role to another.
struct Channel {
  Channel(Tile slots, int writing_warps, int readers);

  int stages() const { return static_cast<int>(*tiles.shape()[0].as_int()); }
  /// One lane commits for its warp.
  void commit(const Expr& turn) const;

  Tile tiles;
  Ring ring;
};

struct AttentionBlock : RingAttentionRecipe {
  struct Stages {
    int queries, keys, values, rewritten;
  };

  AttentionBlock(const RingAttentionRecipe& recipe, const ForwardOperands& operands, Stages stages);

  /// No steps mean that there are no more jobs.
  void post(const Expr& turn, AttentionJob job, const Expr& steps) const;
  /// Does `action` for each job that is posted, and gives it the number of steps. The job's fields
  /// are read from shared memory wherever they are used.
  void for_each_job(const std::function<void(const AttentionJob&, const Expr&)>& action) const;

  const ForwardOperands& o;
  Channel jobs, queries, loaded_keys, loaded_values;
  /// As the consumers take them. Values in FP8 are transposed.
  Channel ready_keys, ready_values;
};

/// A thread holds pairs of scores, but gives the tensor cores FP8 weights in fours. So place `k` of
/// a step's weights and transposed values stands for this key.
inline Expr key_in_place(const Expr& k) {
  return k / 16 * 16 + k % 4 / 2 * 8 + k % 16 / 4 * 2 + k % 2;
}

/// A block starts on the job of its own number, and draws the later ones from `tickets`.
void load_jobs(const AttentionBlock& block, const Expr& first, const Expr& blocks,
               const Tensor& tickets);
/// Opens the roles of the rewriters, from thread `first` on.
void rewrite_cache(const AttentionBlock& block, int first);
void consume_jobs(const AttentionBlock& block);

}  // namespace tilewright::ops
