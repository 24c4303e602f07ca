// A radix select. Histograms narrow down the range of keys in which the last chosen score lies, and
// a scan then gives each chosen position its slot. Nothing is buffered, so any number of scores may
// be equal, and the atomics only count, so their order does not matter.
#include "ops/parameters.h"
#include "ops/selection/top_k.h"
#include "target/gpu.h"
#include "tilewright/math.h"

namespace tilewright::ops {
namespace {

constexpr int kHeld = TopKRecipe::kHeld;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kPasses = 3;

Expr word(int64_t bits) { return cast(u32, bits); }
Expr lane() { return thread_index() % kWarpSize; }
Expr warp() { return thread_index() / kWarpSize; }

/// The keys of the lowest finite score and of infinity.
constexpr int64_t kLowestKey = 0x00800000;
constexpr int64_t kHighestKey = 0xFF800000;

/// It compares as the score does. A NaN counts as minus infinity, and the two zeros are equal.
Expr key_of(const Expr& score) {
  const Expr bits = let("bits", reinterpret(i32, ieee_add(max(score, -infinity(f32)), 0.0)));
  return reinterpret(u32, bits ^ (bits >> 31 | min_value(i32)));
}

/// Bit `i` of lane `j` becomes bit `j` of lane `i`.
Expr transposed(Expr bits) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const Expr low = word(int64_t{UINT32_MAX} / ((1 << distance) + 1));
    const Expr other = shuffle_xor(bits, distance);
    bits = let("bits", select((lane() & distance) == 0, (bits & low) | (other & low) << distance,
                              (bits & ~low) | (other >> distance & low)));
  }
  return bits;
}

/// Sums over the block's threads. A barrier must lie between two uses.
class Scan {
 public:
  struct Sums {
    Expr before, total;
  };

  explicit Scan(int threads)
      : warps_(threads / kWarpSize), totals_(shared("of_warps", u32, {warps_})) {}

  Sums operator()(const Expr& own) const {
    Expr so_far = own;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const Expr other = shuffle_up(so_far, distance);
      so_far = let("so_far", so_far + select(lane() >= distance, other, word(0)));
    }
    for (Taken _ : when(lane() == kWarpSize - 1)) totals_(warp()) = so_far;
    sync_threads();
    const Expr of_warp = let("of_warp", select(lane() < warps_, totals_(lane() % warps_), word(0)));
    const Expr earlier = warp_sum(select(lane() < warp(), of_warp, word(0)));
    return {let("before", earlier + so_far - own), warp_sum(of_warp)};
  }

 private:
  int warps_;
  Tile totals_;
};

/// Chooses among the places from `first` up to `end`, in *chunks* that fill the block's registers.
/// A warp has a run of each chunk, through which its lanes take turns.
class Selector {
 public:
  using OfPlace = std::function<Expr(const Expr& place)>;

  Selector(int threads, Expr first, Expr end, OfPlace score)
      : threads_(threads),
        first_(std::move(first)),
        end_(std::move(end)),
        chunks_(let("chunks", ceil_div(end_ - first_, threads * kHeld))),
        score_(std::move(score)),
        keys_(local("keys", u32, {kHeld})),
        counts_(shared("counts", u32, {kBins})),
        found_(shared("found", i32, {3})),
        scan_(threads),
        low_(var("low", u32, word(kLowestKey))),
        span_(var("span", u32, word(kHighestKey - kLowestKey))),
        wanted_(var("wanted", i32)) {}

  /// Gives `take` each of the `k` best places with its slot, and returns how many there are.
  Expr choose(const Expr& k, const std::function<void(const Expr&, const Expr&)>& take) const {
    for (const Expr& i : unrolled(kHeld)) keys_(i) = word(0);
    narrow(k);
    const Element above = var("above", i32);
    const Element level = var("level", i32);
    for (const Expr& chunk : serial(chunks_)) {
      const auto [over, within] = mark(chunk);
      // A chunk has fewer than 2^16 places, so one scan counts both kinds.
      const auto [before, total] =
          scan_(let("marked", cast(u32, popcount(over) + (popcount(within) << 16))));
      const Element rank = var("rank", i32, level + cast(i32, before >> 16));
      const Element slot =
          var("slot", i32, above + cast(i32, before & 0xFFFF) + min(rank, wanted_));
      const Element left = var("left", u32, over | select(rank < wanted_, within, word(0)));
      for (Taken _ : repeat_while(left != 0)) {
        const Expr bit = let("bit", cast(i32, find_first_set(left)) - 1);
        const Expr is_level = let("is_level", (within >> bit & 1) != 0);
        for (Taken _ : when(!is_level || rank < wanted_)) {
          take(run_of(chunk) + lane() * kHeld + bit, slot);
          slot += 1;
        }
        rank += cast(i32, is_level);
        left = left & (left - 1);
      }
      above += cast(i32, total & 0xFFFF);
      level += cast(i32, total >> 16);
      sync_threads();
    }
    return above + min(level, wanted_);
  }

 private:
  Expr run_of(const Expr& chunk) const {
    return first_ + chunk * (threads_ * kHeld) + warp() * (kWarpSize * kHeld);
  }

  /// Does `action` for each key that this thread has of the chunk, unless its warp has none.
  void for_each_key(const Expr& chunk, const Expr& is_first_use,
                    const std::function<void(const Expr& i)>& action) const {
    const Expr run = let("run", run_of(chunk));
    for (Taken _ : when(run < end_)) {
      for (Taken _ : when(is_first_use || chunks_ > 1)) {
        const Tile scores = local("own", f32, {kHeld});
        const Expr own = computed_once("own", run + lane());
        const Expr room = computed_once("room", end_ - own);
        for (const Expr& i : unrolled(kHeld)) {
          scores(i) = -infinity(f32);
          for (Taken _ : when(i * kWarpSize < room)) scores(i) = score_(own + i * kWarpSize);
        }
        for (const Expr& i : unrolled(kHeld)) keys_(i) = key_of(scores(i));
      }
      for (const Expr& i : unrolled(kHeld)) action(i);
    }
  }

  /// Afterwards the choice is all keys above the range, and the first `wanted_` of those in it.
  void narrow(const Expr& k) const {
    const int bins = kBins / threads_;
    // The highest bins come first in the scan.
    const Expr lowest = kBins - (thread_index() + 1) * bins;
    const Tile own = local("own", u32, {bins});
    wanted_ = k;
    for (const Expr& pass : serial(kPasses)) {
      const Expr shift = let("shift", cast(u32, max(32 - (pass + 1) * kDigitBits, 0)));
      clear(counts_);
      sync_threads();
      for (const Expr& chunk : serial(chunks_)) {
        for_each_key(chunk, pass == 0, [&](const Expr& i) {
          const Expr offset = let("offset", keys_(i) - low_);
          for (Taken _ : when(offset <= span_)) atomic_add(counts_(offset >> shift), word(1));
        });
      }
      sync_threads();

      const Element sum = var("sum", u32);
      for (const Expr& i : vectorized(bins)) own(i) = counts_(lowest + i);
      for (const Expr& i : unrolled(bins)) sum += own(i);
      const auto [before, total] = scan_(let("sum", sum));
      for (Taken _ : when(cast(i32, total) <= wanted_)) break_loop();
      const Element lacking = var("lacking", i32, wanted_ - cast(i32, before));
      for (Taken _ : when(lacking > 0 && lacking <= cast(i32, sum))) {
        for (const Expr& i : unrolled(bins)) {
          const Expr count = let("count", cast(i32, own(bins - 1 - i)));
          for (Taken _ : when(lacking > 0 && lacking <= count))
            found_(0) = lowest + bins - 1 - i, found_(1) = lacking, found_(2) = count;
          lacking -= count;
        }
      }
      sync_threads();
      low_ += cast(u32, found_(0)) << shift;
      span_ = (word(1) << shift) - 1;
      wanted_ = found_(1);
      for (Taken _ : when(found_(2) == wanted_)) break_loop();
    }
    sync_threads();
  }

  /// A bit for each of the thread's `kHeld` neighbouring places: whether it is above the range, and
  /// whether it is in it.
  std::pair<Expr, Expr> mark(const Expr& chunk) const {
    const Element over = var("over", u32);
    const Element reached = var("reached", u32);
    const Expr high = let("high", low_ + span_);
    for_each_key(chunk, false, [&](const Expr& i) {
      const Expr bit = word(1) << cast(u32, i);
      over = select(keys_(i) > high, over | bit, over);
      reached = select(keys_(i) >= low_, reached | bit, reached);
    });
    const Expr above = transposed(over);
    return {above, let("within", transposed(reached) ^ above)};
  }

  int threads_;
  Expr first_, end_, chunks_;
  OfPlace score_;
  Tile keys_, counts_;
  Tile found_;  ///< A bin, how many of its keys are wanted, and how many it has.
  Scan scan_;
  Element low_, span_;  ///< The range of keys, which includes its end.
  Element wanted_;
};

}  // namespace

Kernel TopKRecipe::build() const {
  KernelBuilder kernel("top_k", {.implicit_barriers = false});
  const Tensor scores = kernel.input("scores", score, {kernel.dynamic("span", i64)});
  const Expr stride = kernel.scalar("stride", i64);
  const Expr columns = kernel.scalar("columns", i32);
  const Bounds within(kernel, bounds, kernel.dynamic("queries"));
  const Tensor candidates = kernel.input("candidates", i32, {kernel.dynamic("listed", i64)});
  const Expr length = kernel.scalar("length", i32);
  const Expr rows = kernel.scalar("rows", i32);
  const Expr segments = kernel.scalar("segments", i32);
  const Expr k = kernel.scalar("k", i32);
  const Tensor result = kernel.input("result", i32, {kernel.dynamic("slots", i64)});

  launch_dependent(rows * segments, threads, [&](const Expr& block) {
    const Expr row = let("row", trunc_div(block, segments));
    const Expr of_row = computed_once("of_row", row * stride);
    const auto score_at = [&](const Expr& position) {
      const Expr at = of_row + position;
      assume(at >= 0 && at < scores.shape()[0]);
      return cast(f32, scores(at));
    };
    const Expr listed = has_candidates ? let("listed", trunc_div(candidates.shape()[0], rows)) : 0;
    const auto position_of = [&](const Expr& place) {
      return has_candidates ? let("position", candidates(row * listed + place)) : place;
    };
    const auto score_of = [&](const Expr& place) {
      if (!has_candidates) return score_at(place);
      const Expr position = position_of(place);
      return select(position >= 0, score_at(max(position, 0)), -infinity(f32));
    };

    Expr first = 0;
    Expr end = cast(i32, listed);
    if (!has_candidates) {
      const Expr origin = let("origin", trunc_mod(block, segments) * length);
      first = computed_once("first", max(within.start(row, columns), origin));
      end = origin + min(within.end(row, columns) - origin, length);
    }
    const Selector selector(threads, first, computed_once("end", max(end, first)), score_of);
    const Expr slots = computed_once("slots", cast(i64, block) * k);
    const Expr count = selector.choose(
        k, [&](const Expr& place, const Expr& slot) { result(slots + slot) = position_of(place); });
    for (const Expr& slot : serial(let("count", count) + thread_index(), k, threads))
      result(slots + slot) = -1;
  });
  return kernel.finish();
}

}  // namespace tilewright::ops
