// `mhc_pre` with the weight resident in the registers of a cluster.
//
// A token's `y` needs sums over all its columns, and then its streams again. The weight is as large
// as 48 tokens, so a block that held whole tokens would spend its time reading that. Instead each
// warp keeps 64 columns of every stream's weight, and all tokens pass by: a tile of them stays in
// shared memory while the blocks exchange the few sums that `pre` needs.
#include <algorithm>
#include <bit>

#include "ops/hyper/projection.h"
#include "ops/hyper/split_kernels.h"
#include "ops/parameters.h"
#include "ops/product/cost.h"
#include "support/integers.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

/// The sides of one `mma`: 8 tokens, and the high and the low parts of 8 mixes.
constexpr int kMmaSide = 8;
constexpr int kTokens = 2 * kMmaSide;
constexpr int kStages = 3;
/// A *run* is the 16 bytes of a token's stream that a lane reads at once. The order within K is
/// free, so they serve as they are for two instructions.
constexpr int kRun = 8;
constexpr int kRunWords = kRun / 2;
/// Four lanes have a token in an `mma`, and each takes two runs.
constexpr int kWarpRuns = 8;
/// With four streams the weight takes 192 registers of each thread.
constexpr int kMostWarps = 8;
constexpr int kMostResidentStreams = 4;
constexpr int kMostBlocks = 16;
/// The threads that receive sums, while the others send.
constexpr int kReceivers = kMostResidentStreams * kTokens;
/// The warp that starts the loads. With seven, it is the one that has a scheduler to itself.
constexpr int kLoader = 3;

int64_t all_warps(const Streams& streams) { return pieces(streams.width, kWarpRuns * kRun); }

struct Tensors {
  Tensors(KernelBuilder& kernel, const ResidentRecipe& r)
      : split(kernel, r.mixes),
        results(kernel, r.mixes),
        sums(kernel, r.mixes, r.parts()),
        tokens(kernel.dynamic("tokens")),
        x(Streams{u32, r.streams.count, r.streams.width / 2}.declare(kernel, "x", tokens)),
        weight(kernel.input("weight", f32, {r.mixes.count(), r.streams.count, r.streams.width})),
        clusters(kernel.scalar("clusters", i32)),
        y(kernel.input("y", bf16, {tokens, r.streams.width})) {}

  SplitParameters split;
  SplitResults results;
  TokenSums sums;
  Expr tokens;
  Tensor x, weight;
  Expr clusters;
  Tensor y;
};

class ResidentBlock {
 public:
  ResidentBlock(const ResidentRecipe& recipe, const Tensors& tensors, int warps, const Expr& block)
      : t_(tensors),
        streams_(recipe.streams),
        mixes_(recipe.mixes),
        bands_(static_cast<int>(pieces(recipe.mixes.count(), kMmaSide))),
        blocks_(recipe.parts()),
        warps_(warps),
        cluster_(block / blocks_),
        rank_(block % blocks_),
        warp_(thread_index() / kWarpSize),
        lane_(thread_index() % kWarpSize),
        trips_(let("trips", ceil_div(ceil_div(t_.tokens, kTokens) - cluster_, t_.clusters))),
        tiles_(shared_by_hand("tiles", u32,
                              {kStages, streams_.count, kTokens, warps * kWarpRuns * kRunWords})),
        of_warps_(shared("of_warps", f32, {warps, 1 + bands_ * kMmaSide, kTokens})),
        inbox_(shared("inbox", f32, {2, blocks_, 1 + streams_.count, kTokens})),
        pre_(shared("pre", f32, {kTokens, streams_.count})),
        logits_(shared("logits", f32, {streams_.count, 2})),
        loaded_(barriers("loaded", kStages, kWarpSize)),
        delivered_(barriers("delivered", 2, 1)),
        emptied_(barriers("emptied", 1, warps * kWarpSize)),
        weights_(local("weights", u32, {streams_.count, 2, bands_, 2, 4})) {}

  void run() const {
    sync_cluster();  // Every block's barriers must exist before the first sum is sent.
    allow_next_launch();
    wait_for_previous_launch();
    // In turns: with all the weights in flight at once, no register would be left to convert them.
    for (int trip = 0; trip < kStages; ++trip) {
      start_loading(trip, [] {});
      for (int i = trip; i < streams_.count; i += kStages) load_weights(i);
    }
    for (const Expr& i : parallel(streams_.count)) {
      logits_(i, 0) = t_.split.scale(0);
      logits_(i, 1) = t_.split.base(i);
    }
    arrive(emptied_(0));
    // A tile's sums travel while the next is multiplied.
    for (const Expr& trip : serial(trips_ + 1)) {
      for (Taken _ : when(trip < trips_)) {
        const Expr slot = let("slot", trip % kStages);
        wait(loaded_(slot), trip / kStages % 2);
        for (const Expr& first : serial(0, kTokens, kMmaSide)) multiply(trip, slot, first);
      }
      for (Taken _ : role({0, kReceivers})) {
        for (Taken _ : when(trip > 0)) receive_sums(trip - 1);
      }
      sync_threads();
      for (Taken _ : role({kReceivers, warps_ * kWarpSize - kReceivers})) {
        for (Taken _ : when(trip < trips_)) send_sums(trip);
      }
      for (Taken _ : when(trip > 0)) collapse(trip - 1);
      arrive(emptied_(0));
      for (Taken _ : when(trip > 0)) start_loading(trip - 1 + kStages, [&] { wait_for_all(trip); });
    }
    sync_cluster();
    split();
  }

 private:
  Expr top(const Expr& trip) const { return (trip * t_.clusters + cluster_) * kTokens; }
  /// Where one of this warp's runs starts.
  Expr column(const Expr& run) const { return ((rank_ * warps_ + warp_) * kWarpRuns + run) * kRun; }

  /// Until every warp has left this trip.
  void wait_for_all(const Expr& trip) const { wait(emptied_(0), (trip + 1) % 2); }

  /// As words, a block's columns of a stream are few enough for one box of TMA.
  void start_loading(const Expr& trip, const std::function<void()>& wait_for_room) const {
    for (Taken _ : role({kLoader * kWarpSize, kWarpSize})) {
      for (Taken _ : when(trip < trips_)) {
        const Expr slot = let("free_slot", trip % kStages);
        const Slice tokens{top(trip), top(trip) + kTokens};
        const Slice words{rank_ * tiles_.shape()[3], (rank_ + 1) * tiles_.shape()[3]};
        wait_for_room();
        for (int i = 0; i < streams_.count; ++i)
          start_load(t_.x.at(tokens, i, words), tiles_.at(slot, i, all, all), loaded_(slot));
        arrive(loaded_(slot));
      }
    }
  }

  void load_weights(int i) const {
    for (int run = 0; run < 2; ++run) {
      for (int band = 0; band < bands_; ++band) {
        const Tile whole = local("weight_run", f32, {kRun});
        for (const Expr& e : vectorized(kRun))
          whole(e) = t_.weight(band * kMmaSide + lane_ / 4, i, column(4 * run + lane_ % 4) + e);
        for (int word = 0; word < kRunWords; ++word) {
          const Expr a = whole(2 * word);
          const Expr b = whole(2 * word + 1);
          const Expr high = let("high", as_word(a, b));
          weights_(i, run, band, word / 2, word % 2 * 2) = high;
          weights_(i, run, band, word / 2, word % 2 * 2 + 1) =
              as_word(a - widen(high, 0), b - widen(high, 1));
        }
      }
    }
  }

  static Expr as_word(const Expr& a, const Expr& b) {
    return reinterpret(u32, cast(bf16.with_lanes(2), pack({a, b})));
  }
  static Expr widen(const Expr& word, int half) {
    return reinterpret(f32, half == 0 ? word << 16 : word >> 16 << 16);
  }
  static Expr widen(const Tile& words, int e) { return widen(words(e / 2), e % 2); }

  Tile read_run(const Expr& slot, int stream, const Expr& token, const Expr& run) const {
    Tile words = local("words", u32, {kRunWords});
    for (const Expr& e : vectorized(kRunWords))
      words(e) = tiles_(slot, stream, token, (warp_ * kWarpRuns + run) * kRunWords + e);
    return words;
  }

  /// This lane's two runs of B. Odd tokens read them in the other order, so that neighbours do not
  /// meet in the same banks.
  std::array<Tile, 2> read_operands(const Expr& slot, int stream, const Expr& first) const {
    const Expr odd = lane_ / 4 % 2;
    const Tile early = read_run(slot, stream, first + lane_ / 4, 4 * odd + lane_ % 4);
    const Tile late = read_run(slot, stream, first + lane_ / 4, 4 - 4 * odd + lane_ % 4);
    std::array runs{local("run", u32, {kRunWords}), local("run", u32, {kRunWords})};
    for (int e = 0; e < kRunWords; ++e) {
      runs[0](e) = select(odd == 1, late(e), early(e));
      runs[1](e) = select(odd == 1, early(e), late(e));
    }
    return runs;
  }

  /// This warp's part of the sums of 8 tokens.
  void multiply(const Expr& trip, const Expr& slot, const Expr& first) const {
    const Tile products = local("products", f32, {bands_, 4});
    const Tile squares = local("squares", f32, {2});
    clear(products);
    clear(squares);
    for (int i = 0; i < streams_.count; ++i) {
      for (int run = 0; const Tile& words : read_operands(slot, i, first)) {
        for (int half = 0; half < 2; ++half) {
          for (int band = 0; band < bands_; ++band)
            mma(products(band, 0), weights_(i, run, band, half, 0), words(2 * half), bf16);
        }
        for (int e = 0; e < kRun; ++e)
          squares(e % 2) = fma(widen(words, e), widen(words, e), squares(e % 2));
        ++run;
      }
    }
    wait_for_all(trip - 1);
    for (int band = 0; band < bands_; ++band) {
      for (int e = 0; e < 2; ++e) {
        of_warps_(warp_, 1 + band * kMmaSide + lane_ / 4, first + lane_ % 4 * 2 + e) =
            products(band, e) + products(band, 2 + e);
      }
    }
    const Element total = var("total", f32, squares(0) + squares(1));
    for (const int distance : {1, 2}) total += shuffle_xor(total, distance);
    for (Taken _ : when(lane_ % 4 == 0)) of_warps_(warp_, 0, first + lane_ / 4) = total;
  }

  /// All go to memory, for the split. Those that `pre` needs also go to every block, and are added
  /// up by several threads that each serve a few. Two inboxes are enough, since a block sends only
  /// after it has heard from all about the tile before.
  void send_sums(const Expr& trip) const {
    constexpr int kEach = 4, kGroups = kTokens / kEach;
    const int senders = std::min(blocks_, 4);
    const int sums = 1 + mixes_.count(), sent = 1 + streams_.count;
    for (const Expr& job : parallel((sums + sent * (senders - 1)) * kGroups)) {
      const Expr first = job % kGroups * kEach;
      const Expr row = job / kGroups;
      const Expr n =
          let("n", select(row < sent * senders, row / senders, row - sent * (senders - 1)));
      const Tile totals = local("totals", f32, {warps_, kEach});
      for (int warp = 0; warp < warps_; ++warp) {
        for (const Expr& e : vectorized(kEach)) totals(warp, e) = of_warps_(warp, n, first + e);
      }
      for (int warp = 1; warp < warps_; ++warp) {
        for (int e = 0; e < kEach; ++e) totals(0, e) += totals(warp, e);
      }
      for (Taken _ : when(n < sent)) {
        for (int to = 0; to < blocks_; to += senders) {
          for (int e = 0; e < kEach; e += 2) {
            send_to_block(inbox_(trip % 2, rank_, n, first + e), to + row % senders,
                          pack({totals(0, e), totals(0, e + 1)}), delivered_(trip % 2));
          }
        }
      }
      for (Taken _ : when(n >= sent || row % senders == 0)) {
        for (int e = 0; e < kEach; ++e)
          t_.sums.parts(top(trip) + first + e, rank_, n) = totals(0, e);
      }
    }
  }

  void receive_sums(const Expr& trip) const {
    const Expr box = let("box", trip % 2);
    for (Taken _ : when(thread_index() == 0))
      arrive_expecting(delivered_(box), blocks_ * (1 + streams_.count) * kTokens * f32.bytes());
    wait(delivered_(box), trip / 2 % 2);
    wait_for_all(trip);
    for (auto [i, token] : parallel(streams_.count, kTokens)) {
      const auto total = [&, token = token](const Expr& n) {
        Expr sum = inbox_(box, 0, n, token);
        for (int from = 1; from < blocks_; ++from) sum = sum + inbox_(box, from, n, token);
        return sum;
      };
      const Expr mix = total(1 + i) * norm_factor(total(0), streams_.columns(), t_.sums.norm_eps);
      pre_(token, i) = t_.split.pre(fma(mix, logits_(i, 0), logits_(i, 1)));
    }
  }

  /// This warp's columns of `y`. Eight lanes store a whole line.
  void collapse(const Expr& trip) const {
    const Expr slot = let("slot", trip % kStages);
    const Expr run = lane_ % kWarpRuns;
    for (const Expr& first : serial(0, kTokens, kWarpSize / kWarpRuns)) {
      const Expr token = first + lane_ / kWarpRuns;
      const Tile mix = local("mix", f32, {kRun});
      for (int i = 0; i < streams_.count; ++i) {
        const Tile words = read_run(slot, i, token, run);
        const Expr factor = let("factor", pre_(token, i));
        for (int e = 0; e < kRun; ++e)
          mix(e) = i == 0 ? widen(words, e) * factor : fma(widen(words, e), factor, mix(e));
      }
      const Expr row = computed_once("row", top(trip) + token);
      assume(row >= 0);
      for (const Expr& e : vectorized(kRun)) t_.y(row, column(run) + e) = mix(e);
    }
  }

  /// This block's share of the tokens of each of its cluster's tiles.
  void split() const {
    constexpr int kAtOnce = 64;
    const int share = kTokens / blocks_;
    for (const Expr& first : serial(0, trips_, kAtOnce / share)) {
      sync_threads();
      split_tokens(mixes_, t_.split, t_.results, t_.sums, kAtOnce, [&](const Expr& i) {
        return top(first + i / share) + rank_ * share + i % share;
      });
    }
  }

  const Tensors& t_;
  Streams streams_;
  Mixes mixes_;
  int bands_;  ///< Of 8 mixes.
  int blocks_, warps_;
  Expr cluster_, rank_, warp_, lane_, trips_;
  Tile tiles_, of_warps_, inbox_, pre_;
  Tile logits_;  ///< The scale and the base of each mix of `pre`.
  Tile loaded_, delivered_, emptied_;
  Tile weights_;  ///< By stream, run, band and instruction: its four registers of A.
};

}  // namespace

bool ResidentRecipe::suits(const Machine& machine, const Strided& x) const {
  // A part of an H100, or a smaller one, may have no 16 multiprocessors that can form a cluster.
  constexpr int kWholeProcessors = 132;
  const int most_blocks = machine.processors >= kWholeProcessors ? kMostBlocks : kMostBlocks / 2;
  return machine.target.kind != Target::Host && machine.target.gpu.is_hopper() &&
         streams.type == bf16 && streams.count <= kMostResidentStreams &&
         streams.width % kRun == 0 && x.strides[0] % kRun == 0 &&
         reinterpret_cast<uintptr_t>(x.data) % 16 == 0 && all_warps(streams) > kMostWarps &&
         all_warps(streams) <= most_blocks * kMostWarps;
}

int ResidentRecipe::parts() const {
  return static_cast<int>(std::bit_ceil<uint64_t>(pieces(all_warps(streams), kMostWarps)));
}

int64_t ResidentRecipe::clusters(int64_t tokens, int processors) const {
  return std::min(clusters_at_once({.split = parts()}, processors), pieces(tokens, kTokens));
}

Kernel ResidentRecipe::build() const {
  const auto warps = static_cast<int>(pieces(all_warps(streams), parts()));
  KernelBuilder kernel("mhc_pre", {.implicit_barriers = false});
  const Tensors tensors(kernel, *this);
  for (const Expr& block : grid({tensors.clusters * parts()}, {warps * kWarpSize, {parts(), 1, 1}}))
    ResidentBlock(*this, tensors, warps, block).run();
  return kernel.finish();
}

}  // namespace tilewright::ops
