#include <numeric>

#include "ops/attention/incoming.h"
#include "ops/latent/kernels.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

constexpr int kThreads = 256;

/// A thread holds pairs of sums, but adds four at once. So on Hopper, a column of the keys'
/// gradient has this place.
Expr place_of_column(const Expr& d) { return d / 16 * 16 + d % 8 / 2 * 4 + d % 16 / 8 * 2 + d % 2; }

/// The L2 cache adds fastest to whole lines of 128 bytes. Four lanes hold half a line of one row,
/// so they trade every other half with the four that hold the next row.
void add_whole_lines(const Tile& sums, const Tile& targets, const Tensor& to, const Expr& left) {
  constexpr int kLine = 32;
  const int share = static_cast<int>(*sums.shape()[1].as_int()) / 2;  // A warpgroup's columns.
  const Tile held = local("held", f32, {2, share / 16, 4});
  const auto holder = [&](const std::vector<Expr>& at, const Expr& /*copy*/) {
    return at[1] / share * kWarpgroupSize + at[0] / 16 * kWarpSize + at[0] % 8 * 4 + at[1] % 8 / 2;
  };
  for (const std::vector<Expr>& at : parallel_on(sums.shape(), holder))
    held(at[0] / 8 % 2, at[1] % share / 16, place_of_column(at[1]) % 4) = sums(at[0], at[1]);

  const Expr thread = thread_index();
  const Expr is_odd = thread / 4 % 2 == 1;
  for (int down = 0; down < 2; ++down) {
    for (int half = 0; half < share / 16; half += 2) {
      for (int i = 0; i < 4; ++i) {
        const Element first = held(down, half, i);
        const Element second = held(down, half + 1, i);
        const Expr traded = shuffle_xor(select(is_odd, first, second), 4);
        first = select(is_odd, traded, first);
        second = select(is_odd, second, traded);
      }
    }
    for (int next = 0; next < 2; ++next) {
      const Expr row = thread % kWarpgroupSize / kWarpSize * 16 + down * 8 + thread / 8 % 4 * 2;
      const Expr target = let("target", targets(row + next));
      const Expr column = left + thread / kWarpgroupSize * share + thread % 8 * 4;
      for (Taken _ : when(target >= 0 && target < to.shape()[0])) {
        for (int line = 0; line < share / kLine; ++line) {
          for (const Expr& i : vectorized(4))
            atomic_add(to(target, column + line * kLine + i), held(down, 2 * line + next, i));
        }
      }
    }
  }
}

Tensor declare_key_sums(KernelBuilder& kernel, const LatentForm& form) {
  return kernel.input("key_sums", f32, {kernel.dynamic("keys"), LatentTile::width(form)});
}

class Backward {
 public:
  Backward(KernelBuilder& kernel, const SparseGradientRecipe& recipe)
      : r_(recipe),
        rows_(recipe.tiling.rows),
        keys_(recipe.tiling.keys),
        o_(kernel, recipe.form),
        schedule_(kernel, o_),
        d_out_(kernel.input("d_out", r_.form.type(), o_.out.shape())),
        divisors_(declare_facts(kernel, "divisors", facts_shape(kernel))),
        means_(declare_facts(kernel, "means", facts_shape(kernel))),
        d_q_(kernel.input("d_q", r_.form.type(), {o_.lists, o_.rows, r_.form.dim()})),
        key_sums_(declare_key_sums(kernel, r_.form)) {}

  void launch() const {
    for (const Expr& block : grid({schedule_.teams * schedule_.members}, {.threads = kThreads})) {
      const Expr team = let("team", trunc_div(block, schedule_.members));
      const Line line = o_.line(team);
      sum_up(line, let("row", line.row + (block - team * schedule_.members) * rows_));
    }
  }

 private:
  struct Tiles {
    LatentTile q, kv, d_q;
    Tile d_out, weights, d_scores;
    Tile divisors, means;
    Tile targets;  ///< Each key's row of the sums, or -1.
  };

  static std::vector<Expr> facts_shape(const KernelBuilder& kernel) {
    return {kernel.dynamic("batch"), kernel.dynamic("tokens"), kernel.dynamic("all_heads")};
  }

  void sum_up(const Line& line, const Expr& row) const {
    const Type type = r_.form.type();
    const LatentTile q("q_tile", r_.form, rows_, type);
    const Tiles t{q,
                  {"kv_tile", r_.form, keys_, type},
                  {"d_q_sum", r_.form, rows_, f32, fragment},
                  shared("d_out_tile", type, q.values().shape()),
                  shared("weights", type, {rows_, keys_}),
                  shared("d_scores", type, {rows_, keys_}),
                  shared("divisor", f32, {rows_}),
                  shared("mean", f32, {rows_}),
                  shared("targets", i32, {keys_})};
    const Tile entries = fragment("entries", i32, {keys_});
    const auto look_up = [&](const Expr& first) {
      for (const Expr& j : parallel(keys_)) entries(j) = o_.entry(line, first + j);
    };
    const auto locate = [&](const Expr& j) { return o_.locate(o_.cache, line, j, entries(j)); };
    const auto gather_keys = [&] { t.kv.gather(o_.cache, locate, r_.is_hopper); };

    // A query that sees no key may hold anything.
    const Expr token = let("token", trunc_div(line.list, o_.groups));
    const auto fact = [&](const Tensor& of, const Expr& i) {
      const Expr batch = trunc_div(token, o_.queries);
      return of(batch, line.group * o_.rows + row + i, token - batch * o_.queries);
    };
    for (const Expr& i : parallel(rows_)) {
      t.divisors(i) = select(row + i < o_.rows, fact(divisors_, i), infinity(f32));
      t.means(i) = select(row + i < o_.rows, fact(means_, i), 0.0);
    }
    q.gather(
        o_.q, [&](const Expr& i) { return o_.query(line.list, row + i); }, r_.is_hopper);
    copy(d_out_(line.list, row, 0), t.d_out);
    for (const LatentTile::Piece& piece : t.d_q.pieces) clear(piece.tile);

    if (r_.is_hopper) look_up(0), gather_keys();
    for (const Expr& first : serial(0, line.count, keys_)) {
      if (!r_.is_hopper) look_up(first), gather_keys();
      for (const Expr& j : parallel(keys_)) {
        t.targets(j) =
            select(locate(j).is_valid,
                   (line.batch * o_.cache.rows + entries(j)) * o_.groups + line.group, -1);
      }
      if (r_.is_hopper) look_up(first + keys_), wait_for_copies(), sync_threads();
      differentiate(t);
      for (size_t i = 0; i < q.pieces.size(); ++i)
        gemm(t.d_scores, t.kv.pieces[i].tile, t.d_q.pieces[i].tile);
      if (r_.is_hopper) gather_keys();
      send(t);
    }
    if (r_.is_hopper) wait_for_copies();

    for (const LatentTile::Piece& piece : t.d_q.pieces) {
      for (auto [i, d] : parallel(rows_, piece.tile.shape()[1])) {
        for (Taken _ : when(d < piece.columns))
          d_q_(line.list, row + i, piece.left + d) = piece.tile(i, d);
      }
    }
  }

  /// Gives the weights, and the gradient of the products of `q` and the keys.
  void differentiate(const Tiles& t) const {
    const Tile scores = fragment("scores", f32, {rows_, keys_});
    const Tile d_weights = fragment("d_weights", f32, {rows_, keys_});
    const Expr slope = o_.slope();
    t.q.multiply(t.kv, scores);
    gemm(t.d_out, t.kv.values(), d_weights, {.transpose_b = true, .clear = true});
    for (auto [i, j] : parallel(rows_, keys_)) {
      const Expr weight = let("weight", exp2(fma(scores(i, j), slope, -t.divisors(i))));
      const Expr is_seen = let("is_seen", t.targets(j) >= 0);
      scores(i, j) = select(is_seen, weight, 0.0);
      d_weights(i, j) = select(is_seen, weight * (d_weights(i, j) - t.means(i)) * o_.scale, 0.0);
    }
    copy(scores, t.weights);
    copy(d_weights, t.d_scores);
  }

  /// Adds to the keys' gradient, in runs of columns that fit the registers.
  void send(const Tiles& t) const {
    int place = 0;
    for (const LatentTile::Piece& piece : t.q.pieces) {
      const auto width = static_cast<int>(*piece.tile.shape()[1].as_int());
      const int run = std::gcd(width, 128);
      for (const Expr& left : serial(0, width, run)) {
        const Tile sums = fragment("key_sum", f32, {keys_, run});
        const Slice columns{left, left + run};
        gemm(t.d_scores, piece.tile.at(all, columns), sums, {.transpose_a = true, .clear = true});
        if (place == 0) gemm(t.weights, t.d_out.at(all, columns), sums, {.transpose_a = true});
        add_rows(sums, t.targets, place + left);
      }
      place += width;
    }
  }

  void add_rows(const Tile& sums, const Tile& targets, const Expr& left) const {
    if (r_.is_hopper) return add_whole_lines(sums, targets, key_sums_, left);
    for (auto [j, d] : parallel(keys_, sums.shape()[1]))
      atomic_add(key_sums_(targets(j), left + d), sums(j, d));
  }

  const SparseGradientRecipe& r_;
  int rows_, keys_;
  LatentOperands o_;
  LatentSchedule schedule_;
  Tensor d_out_, divisors_, means_, d_q_, key_sums_;
};

}  // namespace

Kernel SparseGradientRecipe::build() const {
  KernelBuilder kernel("sparse_gradients", {.fast_math = true});
  Backward(kernel, *this).launch();
  return kernel.finish();
}

Kernel KeyGradientRecipe::build() const {
  constexpr int kRows = 8;
  KernelBuilder kernel("round_key_gradient");
  const Tensor sums = declare_key_sums(kernel, form);
  const Tensor d_kv = kernel.input("d_kv", form.type(), {sums.shape()[0], form.dim()});
  const int padding = LatentTile::padded(form.value_dim) - form.value_dim;
  launch_dependent(ceil_div(sums.shape()[0], kRows), kThreads, [&](const Expr& block) {
    for (auto [i, d] : parallel(kRows, form.dim())) {
      const Expr column = d + select(d < form.value_dim, 0, padding);
      d_kv(block * kRows + i, d) =
          sums(block * kRows + i, is_hopper ? place_of_column(column) : column);
    }
  });
  return kernel.finish();
}

}  // namespace tilewright::ops
