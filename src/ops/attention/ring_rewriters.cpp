#include "ops/attention/ring.h"
#include "target/gpu.h"
#include "tilewright/math.h"

namespace tilewright::ops {
namespace {

/// Takes tiles from one channel, and gives each to another in a new form.
class Relay {
 public:
  using Rewrite = std::function<void(const Expr& from_slot, const Expr& to_slot)>;

  Relay(const Channel& from, const Channel& to)
      : from_(from), to_(to), taken_(from.stages()), given_(to.stages()) {}

  void pass(const Rewrite& rewrite) const {
    const Expr taken = taken_.now();
    const Expr given = given_.now();
    const Expr slot = from_.ring.wait(taken);
    rewrite(slot, to_.ring.acquire(given));
    fence_proxy();
    from_.ring.release(taken);
    to_.commit(given);
    taken_.advance();
    given_.advance();
  }

  void widen(int threads) const {
    pass([&](const Expr& from, const Expr& to) {
      // All are read first, since no load would be moved ahead of a store.
      const std::vector<Expr>& shape = from_.tiles.shape();
      const Tile codes = fragment("codes", from_.tiles.type(), {shape[1], shape[2]});
      place_elements(codes, [&](const std::vector<Expr>& at, const Expr& /*copy*/) {
        return (at[0] * shape[2] + at[1]) / 8 % threads;
      });
      copy(from_.tiles.at(from, all, all), codes);
      copy(codes, to_.tiles.at(to, all, all));
    });
  }

 private:
  const Channel &from_, &to_;
  Turn taken_, given_;
};

/// One warp transposes 16 columns of bytes. As pairs, they can be transposed by `ldmatrix`, after
/// which each thread has two columns of the four keys that it must put in one word.
void transpose_columns(const AttentionBlock& block, const Expr& from, const Expr& to,
                       const Expr& left) {
  const int keys = block.keys();
  const int width = block.value_width();
  const Tile loaded =
      block.loaded_values.tiles.view(u16, {block.loaded_values.stages(), keys, width / 2});
  const Tile words =
      block.ready_values.tiles.view(u32, {block.ready_values.stages(), width, keys / 4});
  const Tile pairs = fragment("pairs", u16, {8, keys});
  place_elements(pairs, [](const std::vector<Expr>& at, const Expr& /*copy*/) {
    return at[0] * 4 + at[1] % 8 / 2;
  });
  for (auto [pair, key] : parallel(8, keys)) pairs(pair, key) = loaded(from, key, left / 2 + pair);

  const Tile turned = fragment("turned", u32, {8, keys / 4});
  place_elements(turned, [](const std::vector<Expr>& at, const Expr& /*copy*/) {
    return at[0] * 4 + at[1] % 4;
  });
  for (int turn = 0; turn < 2; ++turn) {
    // Half of the lanes take their odd column first, so that eight rows lie in different banks.
    const auto column = [&](const Expr& pair) { return (pair / 4 + turn) % 2; };
    for (auto [pair, word] : parallel(8, keys / 4)) {
      const auto two = [&, pair = pair, word = word](int first) {
        const Expr key = word / 4 * 16 + word % 4 * 2 + first;
        return reinterpret(u32, pack({pairs(pair, key), pairs(pair, key + 1)}));
      };
      turned(pair, word) = permute_bytes(two(0), two(8), cast(u32, 0x6420 + 0x1111 * column(pair)));
    }
    for (auto [pair, word] : parallel(8, keys / 4))
      words(to, left + 2 * pair + column(pair), word) = turned(pair, word);
  }
}

}  // namespace

void rewrite_cache(const AttentionBlock& block, int first) {
  const int warps = block.rewriters() / kWarpSize;
  const int roles = block.widens() ? 1 : warps;
  const int each = block.rewriters() / roles;
  for (int own = 0; own < roles; ++own) {
    for (Taken _ : role({first + own * each, each})) {
      const Relay keys(block.loaded_keys, block.ready_keys);
      const Relay values(block.loaded_values, block.ready_values);
      // Were it a constant, the loop would be unrolled, and its addresses would not fit.
      const Expr start = shuffle(own, 0);
      assume(start >= 0 && start < warps);
      block.for_each_job([&](const AttentionJob& /*job*/, const Expr& steps) {
        for ([[maybe_unused]] const Expr& step : serial(steps)) {
          if (block.widens()) {
            keys.widen(each);
            values.widen(each);
            continue;
          }
          values.pass([&](const Expr& from, const Expr& to) {
            for (const Expr& strip : serial(start, block.value_width() / 16, warps))
              transpose_columns(block, from, to, 16 * strip);
          });
        }
      });
    }
  }
}

}  // namespace tilewright::ops
