// The kernels of a split. A thread has a token, since its rounds are one long chain.
#pragma once

#include "ops/hyper/split.h"

namespace tilewright::ops {

/// After `SplitParameters`, takes the mixes, `pre`, `post` and `comb`. With `adds_sums` it writes
/// the mixes, and also takes parts x tokens x sums, the columns of a token and the norm's epsilon.
struct SplitRecipe {
  Mixes mixes;
  bool adds_sums;

  Kernel build() const;
  bool operator==(const SplitRecipe&) const = default;
};

/// After `SplitParameters`, takes the mixes; the gradients of `pre`, `post` and `comb`; room for
/// each token's divisors; and the gradients of the mixes, and of the scale and the base
/// in a row for each block.
struct SplitBackwardRecipe {
  static constexpr int kTokens = 32;

  Mixes mixes;
  bool has_pre, has_post, has_comb;

  Kernel build() const;
  bool operator==(const SplitBackwardRecipe&) const = default;
};

}  // namespace tilewright::ops
