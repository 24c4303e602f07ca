// What the roles of Hopper's kernel share.
//
// A block takes tiles of the output in rounds, and goes through its part of K in steps. Each step
// is one turn of a ring, whose slots the producer and the feeders fill and the consumers empty.
#pragma once

#include "ops/product/tiling.h"
#include "ops/turn.h"
#include "tilewright/expert.h"

namespace tilewright::ops {

struct RingBlock : RingRecipe {
  RingBlock(const RingRecipe& recipe, const Operands& operands, const Tensor& scales_by_group,
            const std::array<Expr, 2>& block, const Expr& started);

  Corner corner(const Expr& round) const;
  Expr turn(const Expr& round, const Expr& step) const { return round * steps + step; }
  /// One lane commits for its warp.
  void commit(const Expr& turn) const;
  /// In every block that loads into this one.
  void release(const Expr& turn) const;
  /// The ranks of the blocks with this one's rows, and with its columns, if there are others.
  Expr sharers_of_a() const;
  Expr sharers_of_b() const;

  const Operands& o;
  std::array<Expr, 2> index;  ///< Of the cluster.
  Expr rank;
  std::array<Expr, 2> places;  ///< For a cluster in the output, down and across.
  Expr clusters;               ///< That have tiles, of those that were started.
  Expr rounds, first_step, steps;
  Tensor scales_by_group;  ///< Of `a`.
  Tile a_tiles, b_tiles, a_scales, b_scales;
  Tile group_scales, group_zeros;  ///< Of a woven `b`.
  Ring ring;
};

/// Two pieces of a woven `b`, which a consumer takes from a slot at once.
class Stretch {
 public:
  Stretch(const RingBlock& block, const Expr& slot, int start);

  /// Gives one of them, as the tensor cores take it.
  void widen(int piece, const Tile& into) const;

 private:
  Woven woven_;
  Tile words_;
  std::optional<Tile> scales_, zeros_;
};

/// One warp, which loads `b` by TMA.
void produce(const RingBlock& block, const Expr& lead);
/// `kFeeders` warps, which take turns to load or quantise `a`, and to bring the scales.
void feed(const RingBlock& block, const Expr& least_amax);
/// Whole warpgroups, which multiply and store.
void consume(const RingBlock& block);

}  // namespace tilewright::ops
