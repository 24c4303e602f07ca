// Choosing each token's experts.
#pragma once

#include "ops/call.h"

namespace tilewright::ops {

enum class Scoring : uint8_t { Softmax, Sigmoid, SqrtSoftplus };

/// The options of `route`, checked and with their defaults.
struct Router {
  static constexpr int kMostExperts = 1024;
  /// Added to the sum that normalises the weights.
  static constexpr double kLeastSum = 1e-20;

  Router(const Checker& call, int64_t experts, int64_t k, const RouteOptions& options,
         bool has_bias);

  /// Every score grows with its logit, so those can be ranked, with no roundings to make ties.
  bool ranks_logits;
  int experts, k;
  Scoring scoring;
  int groups, top_groups, group_top;
  bool normalizes;

  bool operator==(const Router&) const = default;
};

/// A warp takes a token. The parameters are the logits, the bias, the mask, the given experts, the
/// scale, and the two results.
struct RouteRecipe {
  Router router;
  Type logit;
  std::optional<Type> bias, given;
  bool has_mask;
  /// Whether a lane sorts only its best few experts, and more if it must. A CPU's lanes cannot
  /// part.
  bool has_short_queues;

  Kernel build() const;
  bool operator==(const RouteRecipe&) const = default;
};

}  // namespace tilewright::ops
