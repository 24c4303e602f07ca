// `mhc_pre` with the weight resident in the registers of a cluster.
//
// A token's `y` needs sums over all its columns, and then its streams again. The weight is as large
// as 48 tokens, so a block that held whole tokens would spend its time reading that. Instead each
// warp keeps 64 columns of every stream's weight, and all tokens pass by: a tile of them stays in
// shared memory while the blocks exchange the few sums that `pre` needs.
#include <algorithm>
#include <bit>

#include "ops/hyper/projection.h"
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
/// A lane has 16 bytes of a token's stream, and four lanes have a *strip*. The order within K is
/// free, so those bytes serve as they are for two instructions.
constexpr int kRun = 8;
constexpr int kStrip = 4 * kRun;
constexpr int kStripsPerWarp = 2;
/// With four streams the weight takes 192 registers of each thread.
constexpr int kMostWarps = 8;
constexpr int kMostResidentStreams = 4;
constexpr int kMostBlocks = 16;

int64_t all_warps(const Streams& streams) { return pieces(streams.width, kStripsPerWarp * kStrip); }

struct Tensors {
  Tensors(KernelBuilder& kernel, const ResidentRecipe& r)
      : split(kernel, r.mixes),
        tokens(kernel.dynamic("tokens")),
        x(kernel.input("x", bf16, {r.streams.count, tokens, r.streams.width},
                       {r.streams.width, kernel.dynamic("x_stride", i64), 1})),
        weight(kernel.input("weight", f32, {r.mixes.count(), r.streams.count, r.streams.width})),
        norm_eps(kernel.scalar("norm_eps", f32)),
        clusters(kernel.scalar("clusters", i32)),
        sums(kernel.input("sums", f32, {r.parts(), tokens, r.mixes.count() + 1})),
        y(kernel.input("y", bf16, {tokens, r.streams.width})) {}

  SplitParameters split;
  Expr tokens;
  Tensor x, weight;
  Expr norm_eps, clusters;
  Tensor sums, y;
};

class ResidentBlock {
 public:
  ResidentBlock(const ResidentRecipe& recipe, const Tensors& tensors, int warps, const Expr& block)
      : t_(tensors),
        streams_(recipe.streams),
        sums_(recipe.mixes.count() + 1),
        bands_(static_cast<int>(pieces(recipe.mixes.count(), kMmaSide))),
        blocks_(recipe.parts()),
        warps_(warps),
        cluster_(block / blocks_),
        rank_(block % blocks_),
        warp_(thread_index() / kWarpSize),
        group_(thread_index() % kWarpSize / 4),
        quarter_(thread_index() % 4),
        trips_(let("trips", ceil_div(ceil_div(t_.tokens, kTokens) - cluster_, t_.clusters))),
        tiles_(shared_by_hand("tiles", bf16,
                              {kStages, warps * kStripsPerWarp, streams_.count, kTokens, kStrip})),
        of_warps_(shared("of_warps", f32, {warps, 1 + bands_ * kMmaSide, kTokens})),
        inbox_(shared("inbox", f32, {2, blocks_, 1 + streams_.count, kTokens})),
        pre_(shared("pre", f32, {streams_.count, kTokens})),
        loaded_(barriers("loaded", kStages, kWarpSize)),
        delivered_(barriers("delivered", 2, 1)),
        weights_(local("weights", u32, {kStripsPerWarp, streams_.count, bands_, 2, 4})) {}

  void run() const {
    sync_cluster();  // Every block's barriers must exist before the first sum is sent.
    allow_next_launch();
    wait_for_previous_launch();
    for (const Expr& trip : serial(kStages - 1)) start_loading(trip);
    load_weights();
    for (const Expr& trip : serial(trips_)) {
      const Expr slot = let("slot", trip % kStages);
      wait(loaded_(slot), trip / kStages % 2);
      for (const Expr& first : serial(0, kTokens, kMmaSide)) multiply(slot, first);
      sync_threads();
      start_loading(trip + kStages - 1);  // All have now left the tile before this one.
      send_sums(trip);
      receive_sums(trip);
      sync_threads();
      for (const Expr& first : serial(0, kTokens, kMmaSide)) collapse(trip, slot, first);
    }
    sync_cluster();
  }

 private:
  Expr top(const Expr& trip) const { return (trip * t_.clusters + cluster_) * kTokens; }
  Expr left_of(const Expr& strip) const {
    return (rank_ * warps_ * kStripsPerWarp + strip) * kStrip;
  }
  /// Where this lane's run starts in one of its warp's strips.
  Expr column(int strip) const { return left_of(warp_ * kStripsPerWarp + strip) + quarter_ * kRun; }

  /// By the last warp, which has the fewest sums to exchange.
  void start_loading(const Expr& trip) const {
    for (Taken _ : role({(warps_ - 1) * kWarpSize, kWarpSize})) {
      for (Taken _ : when(trip < trips_)) {
        const Expr slot = let("free_slot", trip % kStages);
        for (const Expr& strip : serial(warps_ * kStripsPerWarp)) {
          start_load(t_.x.at(0, top(trip), left_of(strip)), tiles_.at(slot, strip, all, all, all),
                     loaded_(slot));
        }
        arrive(loaded_(slot));
      }
    }
  }

  void load_weights() const {
    for (int strip = 0; strip < kStripsPerWarp; ++strip) {
      for (int i = 0; i < streams_.count; ++i) {
        for (int band = 0; band < bands_; ++band) {
          const Tile run = local("weight_run", f32, {kRun});
          for (const Expr& e : vectorized(kRun))
            run(e) = t_.weight(band * kMmaSide + group_, i, column(strip) + e);
          for (int pair = 0; pair < kRun / 2; ++pair) {
            const Expr a = run(2 * pair);
            const Expr b = run(2 * pair + 1);
            weights_(strip, i, band, pair / 2, pair % 2 * 2) = as_word(a, b);
            weights_(strip, i, band, pair / 2, pair % 2 * 2 + 1) =
                as_word(low_part(a), low_part(b));
          }
        }
      }
    }
  }

  static Expr as_word(const Expr& a, const Expr& b) {
    return reinterpret(u32, cast(bf16.with_lanes(2), pack({a, b})));
  }
  static Expr widen(const Tile& words, int e) {
    return reinterpret(f32, e % 2 == 0 ? words(e / 2) << 16 : words(e / 2) >> 16 << 16);
  }

  Tile read_run(const Expr& slot, int strip, int stream, const Expr& token) const {
    const Tile all_words =
        tiles_.view(u32, {kStages, warps_ * kStripsPerWarp, streams_.count, kTokens, kStrip / 2});
    const Tile words = local("words", u32, {kRun / 2});
    for (const Expr& e : vectorized(kRun / 2)) {
      words(e) =
          all_words(slot, warp_ * kStripsPerWarp + strip, stream, token, quarter_ * kRun / 2 + e);
    }
    return words;
  }

  /// This warp's part of the sums of 8 tokens.
  void multiply(const Expr& slot, const Expr& first) const {
    const Tile products = local("products", f32, {bands_, 4});
    const Tile squares = local("squares", f32, {2});
    clear(products);
    clear(squares);
    for (int strip = 0; strip < kStripsPerWarp; ++strip) {
      for (int i = 0; i < streams_.count; ++i) {
        const Tile words = read_run(slot, strip, i, first + group_);
        for (int half = 0; half < 2; ++half) {
          for (int band = 0; band < bands_; ++band)
            mma(products(band, 0), weights_(strip, i, band, half, 0), words(2 * half), bf16);
        }
        for (int e = 0; e < kRun; ++e)
          squares(e % 2) = fma(widen(words, e), widen(words, e), squares(e % 2));
      }
    }
    for (int band = 0; band < bands_; ++band) {
      for (int e = 0; e < 2; ++e) {
        of_warps_(warp_, 1 + band * kMmaSide + group_, first + 2 * quarter_ + e) =
            products(band, e) + products(band, 2 + e);
      }
    }
    const Element total = var("total", f32, squares(0) + squares(1));
    for (const int distance : {1, 2}) total += shuffle_xor(total, distance);
    for (Taken _ : when(quarter_ == 0)) of_warps_(warp_, 0, first + group_) = total;
  }

  /// All go to memory, for the split. Those that `pre` needs also go to every block. Two inboxes
  /// are enough, since a block sends only after it has heard from all about the tile before.
  void send_sums(const Expr& trip) const {
    for (auto [n, pair] : parallel(sums_, kTokens / 2)) {
      const auto total = [&, n = n](const Expr& token) {
        Expr sum = of_warps_(0, n, token);
        for (int warp = 1; warp < warps_; ++warp) sum = sum + of_warps_(warp, n, token);
        return let("sum", sum);
      };
      const std::vector<Expr> two{total(2 * pair), total(2 * pair + 1)};
      for (Taken _ : when(n <= streams_.count)) {
        for (const Expr& to : unrolled(blocks_))
          send_to_block(inbox_(trip % 2, rank_, n, 2 * pair), to, pack(two), delivered_(trip % 2));
      }
      for (int e = 0; e < 2; ++e) t_.sums(rank_, top(trip) + 2 * pair + e, n) = two[e];
    }
  }

  void receive_sums(const Expr& trip) const {
    for (Taken _ : when(thread_index() == 0))
      arrive_expecting(delivered_(trip % 2),
                       blocks_ * (1 + streams_.count) * kTokens * f32.bytes());
    wait(delivered_(trip % 2), trip / 2 % 2);
    for (auto [i, token] : parallel(streams_.count, kTokens)) {
      const auto total = [&, token = token](const Expr& n) {
        Expr sum = inbox_(trip % 2, 0, n, token);
        for (int from = 1; from < blocks_; ++from) sum = sum + inbox_(trip % 2, from, n, token);
        return sum;
      };
      pre_(i, token) =
          t_.split.pre(i, total(1 + i) * norm_factor(total(0), streams_.columns(), t_.norm_eps));
    }
  }

  /// This warp's columns of `y`, for 8 tokens.
  void collapse(const Expr& trip, const Expr& slot, const Expr& first) const {
    const Expr token = first + group_;
    std::vector<Expr> factors;
    for (int i = 0; i < streams_.count; ++i) factors.push_back(let("factor", pre_(i, token)));
    for (int strip = 0; strip < kStripsPerWarp; ++strip) {
      const Tile mix = local("mix", f32, {kRun});
      for (int i = 0; i < streams_.count; ++i) {
        const Tile words = read_run(slot, strip, i, token);
        for (int e = 0; e < kRun; ++e)
          mix(e) = i == 0 ? widen(words, e) * factors[i] : fma(widen(words, e), factors[i], mix(e));
      }
      for (const Expr& e : vectorized(kRun)) t_.y(top(trip) + token, column(strip) + e) = mix(e);
    }
  }

  const Tensors& t_;
  Streams streams_;
  int sums_;   ///< Of one token.
  int bands_;  ///< Of 8 mixes.
  int blocks_, warps_;
  Expr cluster_, rank_, warp_;
  Expr group_, quarter_;  ///< Which four lanes this is among, and which of those it is.
  Expr trips_;
  Tile tiles_, of_warps_, inbox_, pre_, loaded_, delivered_;
  Tile weights_;  ///< By strip, stream, band and instruction: its four registers of A.
};

}  // namespace

bool ResidentRecipe::suits(const Machine& machine) const {
  // A part of an H100, or a smaller one, may have no 16 multiprocessors that can form a cluster.
  constexpr int kWholeProcessors = 132;
  const int most_blocks = machine.processors >= kWholeProcessors ? kMostBlocks : kMostBlocks / 2;
  return machine.target.kind != Target::Host && machine.target.gpu.is_hopper() &&
         streams.type == bf16 && streams.count <= kMostResidentStreams &&
         streams.width % kRun == 0 && all_warps(streams) > kMostWarps &&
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
