#include "ops/experts/route.h"

#include <cmath>

#include "support/check.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

/// With more for each multiprocessor, the number of instructions counts, and not their latency.
constexpr int kBusyTokens = 16;

}  // namespace

Router::Router(const Checker& call, int64_t count, int64_t chosen, const RouteOptions& options,
               bool has_bias) {
  if (count < 1 || count > kMostExperts)
    call.refuse(format("`logits` must have 1 to {} experts, but has {}", kMostExperts, count));
  scoring = static_cast<Scoring>(
      call.choose("scoring", options.scoring, {"softmax", "sigmoid", "sqrt_softplus"}));
  call.expect_within("groups", options.groups, 1, kWarpSize);
  if (count % options.groups != 0)
    call.refuse(format("{} experts do not make {} equal groups", count, options.groups));
  if (options.groups > 1 && !options.top_groups) call.refuse("`groups` needs `top_groups`");
  const int64_t size = count / options.groups;
  call.expect_within("top_groups", options.top_groups.value_or(1), 1, options.groups);
  call.expect_within("group_top", options.group_top.value_or(1), 1, std::min<int64_t>(size, 2));
  call.expect_within("k", chosen, 1, options.top_groups.value_or(1) * size);
  if (!(std::abs(options.scale) <= std::numeric_limits<float>::max()))
    call.refuse(format("`scale` must be a finite float32, but is {}", options.scale));

  experts = static_cast<int>(count);
  k = static_cast<int>(chosen);
  top_groups = static_cast<int>(options.top_groups.value_or(1));
  groups = static_cast<int>(options.groups);
  if (top_groups == groups) top_groups = groups = 1;
  group_top =
      groups == 1 ? 1 : static_cast<int>(options.group_top.value_or(has_bias && size > 1 ? 2 : 1));
  ranks_logits = options.rank_logits || (!has_bias && group_top == 1);
  normalizes = options.normalize.value_or(scoring != Scoring::Softmax);
}

Routing route(const TensorView& logits, int64_t k, const RouteOptions& options,
              const LaunchOptions& launch, const Loc& loc) {
  Call call("route", logits, launch, loc);
  const Strided rows = call.rows("logits", logits, kFloats);
  const Router router(call, rows.columns(), k, options, options.bias.has_value());
  const Strided bias = call.vector("bias", options.bias, rows.columns());
  Strided mask;
  Strided given;
  if (options.mask) {
    call.expect_shape("mask", *options.mask, rows_of(logits), "one for each token");
    mask = call.dense(call.matrix("mask", *options.mask, std::array{boolean})).flat();
  }
  if (options.experts) {
    call.expect_shape("experts", *options.experts, with_columns(logits, k));
    given = call.rows("experts", *options.experts, kIndices);
  }
  Array weights = call.output(f32, with_columns(logits, k));
  Routing routing{std::move(weights), call.output(i32, with_columns(logits, k))};
  if (rows.is_empty()) return routing;
  const auto start = [&](bool has_short_queues) {
    call.launch(RouteRecipe{router, rows.type, bias.maybe_type(), given.maybe_type(),
                            !mask.is_absent(), has_short_queues},
                {rows, bias, mask, given, options.scale, as_matrix(routing.weights),
                 as_matrix(routing.experts)});
  };
  const bool can_branch = call.machine().target.kind != Target::Host && given.is_absent();
  const bool are_many = rows.rows() > int64_t{kBusyTokens} * call.machine().processors;
  start(can_branch && are_many);
  if (can_branch && call.is_rehearsal()) start(!are_many);
  return routing;
}

}  // namespace tilewright::ops
