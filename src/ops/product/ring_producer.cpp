#include "ops/product/ring.h"
#include "ops/quantize/scheme.h"
#include "support/integers.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

/// TMA is slow to fill rows that do not exist, so the last tile gets only the quarters that do.
void load_a(const RingBlock& block, const Corner& corner, const Expr& group, const Expr& slot,
            const Element& barrier) {
  const Expr& top = corner.top;
  if (block.loads_a_scales)  // Then `top` is a multiple of 4, which the compiler must see.
    start_load(block.scales_by_group.at(group, top / 4 * 4), block.a_scales.at(slot, all), barrier);
  const Expr start = group * block.depth();
  const int rows = block.tiling.rows;
  const int piece = rows % 32 == 0 ? rows / 4 : rows;
  const auto load = [&](const Expr& first, int count) {
    start_load(block.o.a.at(top + first, start),
               block.a_tiles.at(slot, Slice{first, first + count}, all), barrier,
               {.ranks = block.sharers_of_a()});
  };
  for (Taken _ : when(piece == rows || corner.bottom - top > rows - piece)) load(0, rows);
  for (Taken _ : otherwise()) {
    for (int first = 0; first + piece < rows; first += piece) {
      for (Taken _ : when(top + first < corner.bottom)) load(first, piece);
    }
  }
}

void load_groups(const RingBlock& block, const Corner& corner, const Expr& start, const Expr& slot,
                 const Element& barrier) {
  const Woven& woven = *block.product.woven;
  const auto load = [&](const Tensor& from, const Tile& to) {
    start_load(from.at(corner.expert, start / woven.group, corner.left),
               to.at(slot, Slice{0, block.groups()}, all), barrier);
  };
  load(block.o.group_scales, block.group_scales);
  if (woven.has_zeros()) load(block.o.group_zeros, block.group_zeros);
}

/// The last slot of a woven `b`'s tile brings what its sums are multiplied by.
void bring_factors(const RingBlock& block, const Corner& corner, const Expr& slot) {
  if (block.product.has_row_factors) {
    for (const Expr& row : parallel(block.tiling.rows))
      block.a_scales(slot, row) = block.o.row_factor(corner, row);
  }
  if (block.product.has_column_factors) {
    for (const Expr& column : parallel(block.tiling.columns))
      block.b_scales(slot, column) = block.o.column_factor(corner, column);
  }
}

/// How many steps a feeder takes at once, if it holds `count` values of each.
int batch_for(const RingBlock& block, int count) {
  if (!block.product.is_scaled()) return 1;
  if (block.product.unquantised) return std::clamp(68 / count, 1, 6);
  // It acquires all their slots before it commits one, so they must lie well within a lap.
  const int most = std::min(1 + (block.stages() - kFeeders) / kFeeders, 6);
  return std::clamp((block.producer_registers() / 8 * 3 - 5) / count, 1, most);
}

/// A feeder fetches several of its steps into registers at once, to hide their latency, and then
/// deposits each as its slot comes free.
class Feeder {
 public:
  Feeder(const RingBlock& block, const Expr& least_amax)
      : block_(block),
        least_amax_(least_amax),
        is_quantising_(block.product.unquantised.has_value()),
        a_count_(held_of_a(block)),
        b_count_(static_cast<int>(pieces(block.tiling.columns / block.scale_span(), kWarpSize))),
        batch_(batch_for(block, a_count_ + b_count_)),
        a_(local("a_held", block.product.unquantised.value_or(block.product.a_scale),
                 {batch_, std::max(a_count_, 1)})),
        b_(local("b_held", block.product.b_scale, {batch_, b_count_})) {}

  int batch() const { return batch_; }

  void fetch(int place, const Corner& corner, const Expr& group) const {
    const Operands& o = block_.o;
    for (int i = 0; i < b_count_; ++i)
      b_(place, i) =
          o.b_scale(corner, min(entry(i) * block_.scale_span(), block_.tiling.columns - 1), group);
    for (int i = 0; i < a_count_; i += is_quantising_ ? kRun : 1) {
      if (!is_quantising_) {
        a_(place, i) = o.a_scale(corner, entry(i), group);
        continue;
      }
      for (const Expr& j : vectorized(kRun))
        a_(place, i + j) = o.a(corner.top + team_row(i), group * kScaleGroup + team_column() + j);
    }
  }

  void deposit(int place, const Expr& slot) const {
    const auto put = [&](const Tile& scales, const Tile& held, int count) {
      for (int i = 0; i < count; ++i) {
        for (Taken _ : when(entry(i) < scales.shape()[1])) scales(slot, entry(i)) = held(place, i);
      }
    };
    put(block_.b_scales, b_, b_count_);
    if (!is_quantising_) return put(block_.a_scales, a_, a_count_);
    for (int i = 0; i < a_count_; i += kRun) quantize(place, i, slot);
    fence_proxy();
  }

 private:
  // A team of lanes quantises a group, and each has a run of it.
  static constexpr int kTeam = 8;
  static constexpr int kRun = kScaleGroup / kTeam;

  static int held_of_a(const RingBlock& block) {
    const int rows = block.tiling.rows;
    if (block.product.unquantised) return static_cast<int>(pieces(rows, kWarpSize / kTeam)) * kRun;
    return block.loads_a_scales ? 0 : static_cast<int>(pieces(rows, kWarpSize));
  }

  static Expr lane() { return thread_index() % kWarpSize; }
  static Expr entry(int i) { return i * kWarpSize + lane(); }
  static Expr team_row(int first) { return entry(first / kRun) / kTeam; }
  static Expr team_column() { return lane() % kTeam * kRun; }

  void quantize(int place, int first, const Expr& slot) const {
    const Scheme scheme;
    const Element largest = var("largest", i32);
    for (const Expr& j : unrolled(kRun))
      largest = max(largest, Scheme::magnitude(a_(place, first + j)));
    for (int distance = 1; distance < kTeam; distance *= 2) {
      const Expr other = shuffle_xor(largest, distance);
      largest = max(largest, other);
    }
    const Expr inverse = let("inverse", scheme.inverse_for(largest, least_amax_));
    for (const Expr& j : vectorized(kRun))
      block_.a_tiles(slot, team_row(first), team_column() + j) =
          scheme.encode(a_(place, first + j), inverse);
    for (Taken _ : when(lane() % kTeam == 0))
      block_.a_scales(slot, team_row(first)) = scheme.scale_for(largest, least_amax_);
  }

  const RingBlock& block_;
  Expr least_amax_;
  bool is_quantising_;
  int a_count_, b_count_;  ///< What each lane holds of one step.
  int batch_;
  Tile a_, b_;
};

void feed_tile(const RingBlock& block, const Expr& round, const Corner& corner,
               const Expr& least_amax) {
  const Feeder feeder(block, least_amax);
  const Expr warp = shuffle(thread_index() / kWarpSize, 0);  // So that it is known to be uniform.
  // A warp's turns are never more than a lap apart, which its waits could not tell from none.
  const Expr own = (warp - block.turn(round, 0)) % kFeeders;
  for (const Expr& first : serial(own, block.steps, kFeeders * feeder.batch())) {
    const auto for_each_step = [&](auto action) {
      for (int place = 0; place < feeder.batch(); ++place) {
        const Expr step = first + place * kFeeders;
        for (Taken _ : when(step < block.steps)) action(place, step, block.turn(round, step));
      }
    };
    for (int place = 0; place < feeder.batch() && block.product.is_scaled(); ++place) {
      const Expr step = min(first + place * kFeeders, block.steps - 1);
      feeder.fetch(place, corner, block.first_step + step);
    }
    if (!block.product.unquantised) {
      for_each_step([&](int, const Expr& step, const Expr& turn) {
        load_a(block, corner, block.first_step + step, block.ring.acquire(turn),
               block.ring.barrier(turn));
      });
    }
    for_each_step([&](int place, const Expr& step, const Expr& turn) {
      const Expr slot =
          block.product.unquantised ? block.ring.acquire(turn) : turn % block.stages();
      if (block.product.is_scaled()) feeder.deposit(place, slot);
      if (block.product.woven) {
        for (Taken _ : when(step == block.steps - 1)) bring_factors(block, corner, slot);
      }
      block.commit(turn);
    });
  }
}

}  // namespace

void produce(const RingBlock& block, const Expr& lead) {
  const Expr trigger = max(block.steps - 1 - lead, 0);
  // Few rows of tiles use the weights at one time, and never again.
  const Tiling& t = block.tiling;
  const bool streams = !t.is_persistent() && (t.is_swapped() || block.product.is_scaled());
  const TmaOptions options{streams ? TmaOptions::First : TmaOptions::Normal, block.sharers_of_b()};
  const Turn next(block.stages());
  for (const Expr& round : serial(block.rounds)) {
    const Corner corner = block.corner(round);
    if (!block.product.is_b_settled) wait_for_previous_launch();
    for (const Expr& step : serial(block.steps)) {
      const Expr start = (block.first_step + step) * block.depth();
      const Expr turn = next.now();
      const Expr slot = block.ring.acquire(turn);
      start_load(block.o.b_at(corner, 0, start), block.b_tiles.at(slot, all, all),
                 block.ring.barrier(turn), options);
      if (block.groups() > 0) load_groups(block, corner, start, slot, block.ring.barrier(turn));
      block.commit(turn);
      for (Taken _ : when(step == trigger)) allow_next_launch();
      next.advance();
    }
  }
}

void feed(const RingBlock& block, const Expr& least_amax) {
  RingBlock by_threads = block;
  by_threads.loads_a_scales = false;
  for (const Expr& round : serial(block.rounds)) {
    const Corner corner = block.corner(round);
    wait_for_previous_launch();
    // An expert's first row may be any, whereas TMA starts on 16 bytes.
    const bool may_fail = block.loads_a_scales && block.product.is_grouped;
    for (Taken _ : when(!may_fail || corner.top % 4 == 0))
      feed_tile(block, round, corner, least_amax);
    if (!may_fail) continue;
    for (Taken _ : otherwise()) feed_tile(by_threads, round, corner, least_amax);
  }
}

}  // namespace tilewright::ops
