// The kernels of a split. A thread has a token, since its rounds are one long chain.
#pragma once

#include "ops/hyper/split.h"

namespace tilewright::ops {

/// What a split gives, and for `hc_split_sinkhorn` also what it takes.
struct SplitResults {
  SplitResults(KernelBuilder& kernel, const Mixes& mixes);

  Tensor mixes, pre, post, comb;
};

/// Tokens x parts x sums, which cover so many columns in all.
struct TokenSums {
  TokenSums(KernelBuilder& kernel, const Mixes& mixes, const Expr& part_count);

  Tensor parts;
  Expr columns, norm_eps;
};

/// A block's work on `count` tokens. Without sums, it reads the mixes.
void split_tokens(const Mixes& mixes, const SplitParameters& p, const SplitResults& results,
                  const std::optional<TokenSums>& sums, int count,
                  const std::function<Expr(const Expr& i)>& token);

/// Takes `SplitParameters` and `SplitResults`, and with `adds_sums` also `TokenSums`.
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
