// One warp loads keys by TMA, and each warpgroup multiplies them with queries of its own, which
// stay in shared memory. The other warps fill in the scores of the keys that no query counts.
//
// Keys are the rows of a product. Of its columns a thread holds two in every eight, so the heads
// are dealt out to them in such a way that all those of a thread belong to one query. It then sums
// them with weights that stay in its registers.
#include "ops/parameters.h"
#include "ops/selection/indexer.h"
#include "ops/turn.h"
#include "support/integers.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

constexpr int kKeys = RingIndexRecipe::kKeys;
/// For the tiles, which leaves some for the barriers and for each block's own use.
constexpr int kSharedBytes = 220 << 10;
constexpr int kMostStages = 8;
constexpr int kQuad = 4;  ///< The lanes that share a row of a product.
constexpr int kConsumerRegisters = 232;
constexpr int kHelperRegisters = 40;

/// Each is the first of one for each warpgroup.
enum NamedBarrier : uint8_t { kTurn = 1, kQueriesLoaded = 3 };

Expr lane() { return thread_index() % kWarpSize; }

/// A warpgroup's queries, and their products with a step's keys. A thread has two of those keys.
class Products {
 public:
  /// A barrier must follow.
  Products(const RingIndexRecipe& recipe, const IndexOperands& o, const Expr& first_query)
      : run_(recipe.run()),
        team_(recipe.team),
        q_(shared_by_hand("q_tile", recipe.form.q, {kQuad * run_, recipe.width()})),
        weights_(local("weights", f32, {run_})),
        dots_(fragment("dots", f32, {kKeys, kQuad * run_})) {
    for (auto [column, d] : parallel(kQuad * run_, recipe.width())) {
      const Expr place = column / 2 % kQuad;
      q_(column, d) =
          o.q(first_query + place / team_, head(place, column / (2 * kQuad) * 2 + column % 2), d);
    }
    for (const Expr& i : unrolled(run_))
      weights_(i) = 0.5 * o.weight(first_query + own_query(), head(lane() % kQuad, i));
    fence_proxy();
  }

  Expr own_query() const { return lane() % kQuad / team_; }
  static Expr own_key(int half) {
    return thread_index() % kWarpgroupSize / kWarpSize * 16 + half * 8 + lane() / kQuad;
  }

  void start(const Part& keys) const {
    gemm(keys, q_, dots_, {.transpose_b = true, .clear = true, .async = true});
  }

  /// Over all the heads, for each of the thread's keys.
  std::array<Expr, 2> sums() const {
    const Tile parts = local("parts", f32, {2, 2});
    for (const Expr& i : unrolled(4)) parts(i / 2, i % 2) = 0;
    const auto holder = [](const std::vector<Expr>& at, const Expr& /*replica*/) {
      return at[0] / 16 * kWarpSize + at[0] % 8 * kQuad + at[1] / 2 % kQuad;
    };
    for (const std::vector<Expr>& at : parallel_on(dots_.shape(), holder)) {
      parts(at[0] / 8 % 2, at[1] % 2) +=
          weights_(at[1] / (2 * kQuad) * 2 + at[1] % 2) * twice_relu(dots_(at[0], at[1]));
    }
    std::array<Expr, 2> sums;
    for (int half = 0; Expr & sum : sums) {
      sum = let("sum", parts(half, 0) + parts(half, 1));
      for (int distance = 1; distance < team_; distance *= 2)
        sum = let("sum", sum + shuffle_xor(sum, distance));
      ++half;
    }
    return sums;
  }

 private:
  /// The one that a lane has at `i` of its run, by the lane's place among four.
  Expr head(const Expr& place, const Expr& i) const { return place % team_ * run_ + i; }

  int run_, team_;
  Tile q_, weights_, dots_;
};

class Block {
 public:
  Block(const RingIndexRecipe& recipe, const IndexOperands& operands, const Expr& number,
        const Expr& splits)
      : r_(recipe),
        o_(operands),
        splits_(splits),
        split_(let("split", trunc_mod(number, splits))),
        keys_(shared("k_tiles", r_.form.k, {r_.stages(), kKeys, r_.width()})),
        scales_(shared("k_scales", f32, {r_.stages(), kKeys})),
        ring_(r_.stages(), kWarpSize, r_.warpgroups * kWarpgroupSize) {
    allow_next_launch();
    wait_for_previous_launch();
    const Expr groups = ceil_div(o_.length, r_.queries());
    const Expr group = let("group", trunc_div(number, splits));
    sequence_ = computed_once("sequence", trunc_div(group, groups));
    // Later queries usually have more keys, so they start first.
    top_ = computed_once("top", (groups - 1 - trunc_mod(group, groups)) * r_.queries());

    const Expr own = top_ + lane() % r_.queries();
    const Expr start = let("start", o_.start(query(own)));
    const Expr end = let("end", o_.end(query(own)));
    const Expr has_keys = let("has_keys", own < o_.length && start < end);
    const Expr high = warp_max(select(has_keys, end, 0));
    const Expr low = warp_min(select(has_keys, start, o_.keys));
    origin_ = computed_once("skipped", min(low, high) / kKeys) * kKeys;
    steps_ = computed_once("steps", ceil_div(high - origin_, kKeys));
  }

  void load() const {
    const Turn next(r_.stages());
    const auto [first, end] = own_share(steps_);
    // Each lane looks up the page of one step.
    for (const Expr& batch : serial(first, end, kWarpSize)) {
      const Expr own = let("own", o_.pages.slab(sequence_, key_of(min(batch + lane(), end - 1))));
      for (const Expr& each : serial(min(end - batch, kWarpSize))) {
        const Expr slab = shuffle(own, each);
        const Expr row = let("row", o_.pages.row(key_of(batch + each)));
        const Slice rows{row, row + kKeys};
        const Expr turn = next.now();
        const Expr slot = ring_.acquire(turn);
        start_load(o_.k.at(slab, rows, Slice{0, r_.width()}), keys_.at(slot, all, all),
                   ring_.barrier(turn));
        if (r_.form.scales_keys)
          start_load(o_.k_scales.at(slab, rows), scales_.at(slot, all), ring_.barrier(turn));
        ring_.commit(turn);
        next.advance();
      }
    }
  }

  /// `thread` counts from 0 among so many.
  void fill_rest(const Expr& thread, int threads) const {
    const Expr covered = let("covered", min(steps_ * kKeys, o_.keys - origin_));
    const auto [first, end] = own_share(o_.keys - covered);
    for (const Expr& i : serial(min(o_.length - top_, r_.queries()))) {
      for (const Expr& j : serial(first + thread, end, threads))
        o_.write(sequence_, top_ + i, select(j < origin_, j, j + covered), -infinity(f32));
    }
  }

  void consume(int warpgroup) const {
    const Expr top = top_ + warpgroup * r_.queries() / r_.warpgroups;
    const Products products(r_, o_, query(top));
    sync_threads(kQueriesLoaded + warpgroup, kWarpgroupSize);
    const Expr own = top + products.own_query();
    const Expr start = computed_once("start", o_.start(query(own)));
    const Expr count = computed_once("count", cast(u32, max(o_.end(query(own)) - start, 0)));
    const Tile scales = local("scales", f32, {2});

    // One warpgroup multiplies while the other sums.
    const bool takes_turns = r_.warpgroups > 1;
    const auto await_turn = [&] { sync_threads(kTurn + warpgroup, 2 * kWarpgroupSize); };
    const auto pass_turn = [&] { arrive(kTurn + 1 - warpgroup, 2 * kWarpgroupSize); };
    if (warpgroup == 1) pass_turn();
    const Turn next(r_.stages());
    const auto [first, end] = own_share(steps_);
    for (const Expr& step : serial(first, end, 1)) {
      const Expr turn = next.now();
      const Expr slot = ring_.wait(turn);
      if (takes_turns) await_turn();
      products.start(keys_.at(slot, all, all));
      if (takes_turns) pass_turn();
      for (int half = 0; half < 2; ++half)
        scales(half) = r_.form.scales_keys ? scales_(slot, Products::own_key(half)) : Expr(1.0);
      next.advance();
      wait_for_gemms();
      ring_.release(turn);

      const std::array sums = products.sums();
      for (int half = 0; half < 2; ++half) {
        const Expr key = key_of(step) + Products::own_key(half);
        const Expr score = let("score", select(cast(u32, key - start) < count,
                                               sums.at(half) * scales(half), -infinity(f32)));
        for (Taken _ : when(lane() % r_.team == half % r_.team))
          o_.write(sequence_, own, key, score);
      }
    }
    if (takes_turns && warpgroup == 0) await_turn();
  }

 private:
  Expr query(const Expr& in_sequence) const { return sequence_ * o_.length + in_sequence; }
  Expr key_of(const Expr& step) const { return origin_ + step * kKeys; }

  /// The range that this split has of so many things.
  std::pair<Expr, Expr> own_share(const Expr& count) const {
    const Expr each = let("each", trunc_div(count + splits_ - 1, splits_));
    return {computed_once("first", min(split_ * each, count)),
            computed_once("end", min((split_ + 1) * each, count))};
  }

  const RingIndexRecipe& r_;
  const IndexOperands& o_;
  Expr splits_, split_;
  Tile keys_, scales_;
  Ring ring_;
  Expr sequence_, top_;  ///< The latter is the first query's place in it.
  Expr origin_, steps_;  ///< These cover the keys that any of the block's queries counts.
};

}  // namespace

std::optional<RingIndexRecipe> RingIndexRecipe::choose(const IndexForm& form, int64_t length) {
  if (form.q != form.k || form.page % kKeys != 0 || form.heads > 4 * kLongestRun)
    return std::nullopt;
  RingIndexRecipe recipe{form, length > 4 ? 2 : 1, length > 4 ? 1 : (length > 1 ? 2 : 4)};
  const auto fits = [&] { return recipe.run() <= kLongestRun && recipe.stages() >= 3; };
  while (!fits() && recipe.team < 4) recipe.team *= 2;
  if (!fits()) recipe.warpgroups = 1;
  return fits() ? std::optional(recipe) : std::nullopt;
}

int RingIndexRecipe::run() const { return static_cast<int>(round_up(pieces(form.heads, team), 2)); }
int RingIndexRecipe::width() const { return static_cast<int>(round_up(form.dim, 64)); }

/// A head of a run takes three registers: two sums and a weight.
int RingIndexRecipe::resident_blocks() const {
  return warpgroups == 1 && run() <= 32 && width() * form.k.bytes() <= 256 ? 2 : 1;
}

int RingIndexRecipe::stages() const {
  const int row = width() * form.k.bytes();
  const int room = kSharedBytes / resident_blocks() - warpgroups * 4 * run() * row;
  return std::min(room / (kKeys * (row + f32.bytes())), kMostStages);
}

Kernel RingIndexRecipe::build() const {
  KernelBuilder kernel("index_scores", {.implicit_barriers = false});
  const IndexOperands o(kernel, form);
  const Expr splits = kernel.scalar("splits", i32);
  const int consumers = warpgroups * kWarpgroupSize;
  const bool moves_registers = warpgroups > 1;
  const int helpers = moves_registers ? kWarpgroupSize : 2 * kWarpSize;

  for (const Expr& number :
       grid({o.sequences * ceil_div(o.length, queries()) * splits},
            {.threads = consumers + helpers, .min_blocks = resident_blocks()})) {
    const Block block(*this, o, number, splits);
    for (Taken _ : role({consumers, helpers, moves_registers ? kHelperRegisters : 0})) {
      const int fillers = helpers - kWarpSize;
      for (Taken _ : role({consumers + fillers, kWarpSize})) block.load();
      for (Taken _ : role({consumers, fillers}))
        block.fill_rest(thread_index() - consumers, fillers);
    }
    for (Taken _ : role({0, consumers, moves_registers ? kConsumerRegisters : 0})) {
      for (int warpgroup = 0; warpgroup < warpgroups; ++warpgroup) {
        for (Taken _ : role({warpgroup * kWarpgroupSize, kWarpgroupSize})) block.consume(warpgroup);
      }
    }
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
