// The running softmax of a tile of queries, in the registers of the warps that multiply.
//
// A weight is 2^(slope * (score - peak) + offset). That is one multiply-add and an exponential
// while a row's logits are small enough for the product of slope and peak to be rounded; where they
// are not, the peak is subtracted first.
#pragma once

#include <cmath>

#include "tilewright/expert.h"

namespace tilewright::ops {

/// A fragment with an element for each of the four threads that share a row of scores.
Tile of_lanes(const std::string& name, int rows, Type type = f32);
/// Combines the columns that each of those holds.
void reduce_in_lanes(const Tile& from, const Tile& to, Expr (*combine)(const Expr&, const Expr&));
/// The same for a whole warp.
Expr in_any_lane(int rows, const std::function<Expr(const Expr& row, const Expr& lane)>& holds);

/// The same in plain tile operations, for any target.
class PlainSoftmax {
 public:
  PlainSoftmax(int rows, int keys, Expr slope);

  /// Turns this step's scores into weights, and rescales the total to meet them.
  void weigh(const Tile& weights, const Tile& total) const;
  /// Each row's `top`. No step may follow.
  const Tile& finish() const;

  Tile scores, sum;

 private:
  Expr slope_;
  Tile peak_;
};

class RunningSoftmax {
 public:
  RunningSoftmax(int rows, int keys, Type of_weights);

  void reset(const Expr& slope) const;

  /// Raises the peaks to this step's scores, and prepares their exponentials. What was summed
  /// before must be multiplied by `decay`.
  void follow() const;
  /// After `follow`, or with the peaks of an earlier step.
  void exponentiate(int first, int end) const;
  /// Rounds the exponentials to `weights`, and sums each thread's.
  void round() const;
  /// All three, after which the next step may keep the peaks.
  void weigh() const;
  /// Whether an old peak has let a weight of this warp grow too large. Not for FP8.
  Expr overflows() const;
  /// Counts the weights in the sums.
  void accept() const;

  /// What a rounded weight of 1 stands for.
  double unit() const { return std::exp2(-offset_); }
  /// Each row's `top` and `sum`, as `ForwardOperands::write` takes them.
  std::pair<Tile, Tile> totals() const;

  Tile scores, weights, decay;

 private:
  int rows_, keys_;
  double offset_;
  Element slope_;
  Tile exponentials_, peak_;
  /// What the short form adds. Where that will not do it is infinite, and so would a weight be.
  Tile aimed_;
  Tile shift_;  ///< What this step's exponents add.
  Tile parts_, sums_;
};

}  // namespace tilewright::ops
