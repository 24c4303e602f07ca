// It is thread-level code, so every target adds and compares in the same order.
#include <bit>
#include <numbers>

#include "ops/experts/route.h"
#include "ops/parameters.h"
#include "support/integers.h"
#include "target/gpu.h"
#include "tilewright/math.h"

namespace tilewright::ops {
namespace {

constexpr int kWarps = 4;
/// Few lanes have more than two of a token's best experts.
constexpr int kShortQueue = 3;

/// The rank of an expert that cannot be chosen. Taking the larger of it and a NaN gives it too.
Expr never() { return -infinity(f32); }

/// An integer that compares as the rank does, which a warp reduces in one instruction.
Expr key_of(const Expr& rank) {
  const Expr bits = reinterpret(i32, ieee_add(rank, 0.0));  // The two zeros are equal.
  return bits ^ (bits >> 31 & max_value(i32));
}

/// Unlike `exp`, it stays within the normal numbers, and so takes half as many instructions.
Expr bounded_exp(const Expr& exponent) {
  constexpr double kLn2High = 0x1.63p-1;
  constexpr double kRounder = 0x1.8p23;  // Added to a number, it leaves that in the low bits.
  const Expr x = let("x", clamp(exponent, -86.0, 88.0));
  const Expr shifted = let("shifted", fma(x, std::numbers::log2e, kRounder));
  const Expr n = let("n", ieee_add(shifted, -kRounder));
  const Expr rest = let("rest", fma(n, kLn2High - std::numbers::ln2, fma(n, -kLn2High, x)));
  Expr series = cast(f32, 1.0 / 5040);
  for (const double divisor : {720, 120, 24, 6, 2, 1, 1}) series = fma(series, rest, 1 / divisor);
  return reinterpret(f32, reinterpret(u32, series) + (reinterpret(u32, shifted) << cast(u32, 23)));
}

/// A lane's best experts, in order. Of equals, the one with the lower number is ahead.
class Queue {
 public:
  /// The lane's experts are numbered from `first` on, and at most `wanted` will be taken.
  Queue(const Tile& ranks, const Expr& first, int wanted, int length)
      : ranks_(ranks),
        first_(first),
        length_(std::min(wanted, length)),
        may_run_out_(length < wanted),
        keys_(local("keys", i32, {length_ + 1})),
        experts_(local("queued", i32, {length_ + 1})) {
    fill([](const Expr& key, const Expr& /*expert*/) { return key; });
  }

  /// Removes the warp's best expert, and gives its number or -1.
  Expr take_best() const {
    const Expr top = warp_max(keys_(0));
    const Expr best = warp_min(select(keys_(0) == top, experts_(0), max_value(i32)));
    const Expr is_own = let("is_own", experts_(0) == best);
    for (const Expr& i : unrolled(length_)) {
      keys_(i) = select(is_own, keys_(i + 1), keys_(i));
      experts_(i) = select(is_own, experts_(i + 1), experts_(i));
    }
    for (Taken _ : when(may_run_out_ && keys_(0) == kRunOut)) {
      fill([&](const Expr& key, const Expr& expert) {
        return select(key < top || (key == top && expert > best), key, key_of(never()));
      });
    }
    return select(top > key_of(never()), best, -1);
  }

 private:
  static constexpr int kRunOut = INT32_MAX;

  void fill(const std::function<Expr(const Expr& key, const Expr& expert)>& unless_taken) const {
    for (const Expr& i : unrolled(length_ + 1)) keys_(i) = key_of(never()), experts_(i) = 0;
    if (may_run_out_) keys_(length_) = kRunOut;
    for (const Expr& i : unrolled(ranks_.shape()[0]))
      offer(let("key", unless_taken(key_of(ranks_(i)), first_ + i)), first_ + i, i);
  }

  /// `earlier` is how many were offered before.
  void offer(const Expr& key, const Expr& expert, const Expr& earlier) const {
    const auto beats = [&](const Expr& place) { return place >= earlier || key > keys_(place); };
    for (const Expr& behind : unrolled(length_)) {
      const Expr place = length_ - 1 - behind;
      const Expr ahead = max(place - 1, 0);
      const Expr moves_back = let("moves_back", place > 0 && beats(ahead));
      const Expr enters = let("enters", beats(place));
      keys_(place) = select(moves_back, keys_(ahead), select(enters, key, keys_(place)));
      experts_(place) =
          select(moves_back, experts_(ahead), select(enters, expert, experts_(place)));
    }
  }

  Tile ranks_;
  Expr first_;
  int length_;
  bool may_run_out_;
  Tile keys_, experts_;
};

/// One token's logits. A *team* of lanes has a group, and each lane a run of that.
class Token {
 public:
  Token(const Router& router, const Tensor& logits, const Expr& token)
      : router_(router),
        size_(router.experts / router.groups),
        team_(static_cast<int>(std::bit_floor<unsigned>(kWarpSize / router.groups))),
        run_(static_cast<int>(pieces(size_, team_))),
        lane_(thread_index() % kWarpSize),
        first_(lane_ / team_ * size_ + lane_ % team_ * run_),
        held_(local("held", f32, {run_})) {
    for (const Expr& i : vectorized(run_)) held_(i) = logits(token, first_ + i);
    for (const Expr& i : unrolled(run_)) {
      const Expr exists = lane_ / team_ < router.groups && lane_ % team_ * run_ + i < size_;
      held_(i) = select(exists, max(held_(i), never()), never());
    }
    if (router.scoring != Scoring::Softmax) return;
    const Element own = var("own", f32, never());
    for (const Expr& i : unrolled(run_)) own = max(own, held_(i));
    largest_ = warp_max(own);
    const Element sum = var("sum", f32);
    for (const Expr& i : unrolled(run_)) sum = ieee_add(sum, bounded_exp(below_top(held_(i))));
    share_ = let("share", ieee_div(1.0, warp_sum(sum)));
  }

  Expr score(const Expr& logit) const {
    if (router_.scoring == Scoring::Softmax) return ieee_mul(exp(below_top(logit)), share_);
    if (router_.scoring == Scoring::Sigmoid)
      return ieee_div(1.0, ieee_add(1.0, bounded_exp(-logit)));
    return ieee_sqrt(select(logit > 20.0, logit, log1p(exp(logit))));
  }

  /// Replaces the logits by what the experts are ranked by.
  void rank(const MaybeVector& bias) const {
    const Tile added = local("added", f32, {run_});
    for (const Expr& i : vectorized(run_)) added(i) = bias.value_or(first_ + i, 0);
    for (const Expr& i : unrolled(run_)) {
      // A choice between ranks would become a branch around the score.
      const Expr offset = select(held_(i) > never(), added(i), never());
      const Expr own = router_.ranks_logits ? Expr(held_(i)) : score(held_(i));
      held_(i) = max(ieee_add(own, offset), never());
    }
    if (router_.groups == 1) return;
    const Expr own = group_rank();
    const Element better = var("better", i32);
    for (int group = 0; group < router_.groups; ++group) {
      const Expr other = shuffle(own, group * team_);
      better += cast(i32, other > own || (other == own && group < lane_ / team_));
    }
    for (const Expr& i : unrolled(run_))
      held_(i) = select(better < router_.top_groups, held_(i), never());
  }

  Queue line_up(int length) const { return {held_, first_, std::min(router_.k, run_), length}; }

 private:
  Expr below_top(const Expr& logit) const {
    return select(logit == largest_, 0.0, logit - largest_);
  }

  /// In all the lanes of its team.
  Expr group_rank() const {
    const Element best = var("best", f32, never());
    const Element second = var("second", f32, never());
    const auto meet = [&](const Expr& other) {
      second = max(second, min(best, other));
      best = max(best, other);
    };
    for (const Expr& i : unrolled(run_)) meet(held_(i));
    for (int distance = 1; distance < team_; distance *= 2) {
      const Expr other = shuffle_xor(best, distance);
      if (router_.group_top == 2) {
        const Expr its_second = shuffle_xor(second, distance);
        second = max(second, its_second);
      }
      meet(other);
    }
    return let("group", router_.group_top == 2 ? max(best + second, never()) : Expr(best));
  }

  const Router& router_;
  int size_, team_, run_;
  Expr lane_, first_;
  Tile held_;
  Expr largest_, share_;  ///< Of the softmax.
};

}  // namespace

Kernel RouteRecipe::build() const {
  KernelBuilder kernel("route", {.portable_math = true});
  const int k = router.k;
  const Expr tokens = kernel.dynamic("tokens");
  const Tensor logits = declare_rows(kernel, "logits", logit, tokens, router.experts);
  const MaybeVector biases(kernel, "bias", bias, router.experts);
  const Tensor mask = kernel.input("mask", boolean, {tokens});
  const Tensor choice = declare_rows(kernel, "given", given.value_or(i32), tokens, k);
  const Expr scale = kernel.scalar("scale", f32);
  const Tensor weights = kernel.input("weights", f32, {tokens, k});
  const Tensor experts = kernel.input("experts", i32, {tokens, k});

  launch_dependent(ceil_div(tokens, kWarps), kWarps * kWarpSize, [&](const Expr& block) {
    const Expr at = block * kWarps + thread_index() / kWarpSize;
    const Expr lane = thread_index() % kWarpSize;
    const Token token(router, logits, at);
    std::optional<Queue> queue;
    if (!given) {
      token.rank(biases);
      queue.emplace(token.line_up(has_short_queues ? kShortQueue : k));
    }

    // Each lane has one slot of a batch.
    const int64_t batches = pieces(k, kWarpSize);
    const Tile scores = local("scores", f32, {batches});
    const Element sum = var("sum", f32);
    for (const Expr& batch : serial(batches)) {
      const Expr slot = batch * kWarpSize + lane;
      const Element chosen = var("chosen", i32, -1);
      if (!queue) {
        const Expr named = let("named", choice(at, slot));
        chosen = select(slot < k && named >= 0 && named < router.experts, named, -1);
      } else {
        for (const Expr& turn : serial(min(k - batch * kWarpSize, kWarpSize))) {
          const Expr expert = queue->take_best();
          chosen = select(lane == turn, expert, chosen);
        }
      }
      if (has_mask) chosen = select(mask(at), chosen, -1);
      const Expr own = let("logit", cast(f32, logits(at, max(chosen, 0))));
      scores(batch) = select(chosen >= 0 && own > never(), token.score(own), 0.0);
      experts(at, slot) = chosen;
      sum = ieee_add(sum, scores(batch));
    }
    const Expr whole = router.normalizes ? ieee_add(warp_sum(sum), Router::kLeastSum) : 1.0;
    for (const Expr& batch : serial(batches))
      weights(at, batch * kWarpSize + lane) = ieee_mul(ieee_div(scores(batch), whole), scale);
  });
  return kernel.finish();
}

}  // namespace tilewright::ops
