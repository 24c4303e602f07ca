#include "ops/hyper/pre_gradients.h"

#include <algorithm>

#include "ops/parameters.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

constexpr int kThreads = 128;
constexpr int kTokensPerTrip = 16;

int columns_per_block(const Mixes& mixes) { return kThreads * (mixes.count() <= 24 ? 2 : 1); }

}  // namespace

Kernel PreDotsRecipe::build() const {
  const int count = streams.count;
  KernelBuilder kernel("mhc_pre_dots");
  const Expr tokens = kernel.dynamic("tokens");
  const Tensor x = streams.declare(kernel, "x", tokens);
  const Tensor dy = declare_rows(kernel, "dy", streams.type, tokens, streams.width);
  const Tensor given = kernel.input("given", f32, {tokens, count});
  const Expr eps = kernel.scalar("eps", f32);
  const Tensor d_pre = kernel.input("d_pre", f32, {tokens, count});
  const Tensor norm_factors = kernel.input("norm_factors", f32, {tokens});
  launch_dependent(tokens, kPieceThreads, [&](const Expr& token) {
    const Tile dots = reducer("dots", f32, {count + 1});
    clear(dots);
    for (const Expr& left : serial(0, streams.width, kPieceColumns)) {
      const std::vector<Tile> held = load_pieces("x_piece", x, token, left);
      const Tile gradient = fragment("dy_piece", streams.type, {kPieceColumns});
      copy(dy.at(token, left), gradient);
      for (const Expr& j : parallel(kPieceColumns)) {
        Expr squares = 0.0;
        for (int i = 0; i < count; ++i) {
          const Expr value = cast(f32, held[i](j));
          dots(i) += value * cast(f32, gradient(j));
          squares = fma(value, value, squares);
        }
        dots(count) += squares;
      }
    }
    finalize(dots);
    for (const Expr& i : parallel(count))
      d_pre(token, i) = has_pre ? dots(i) + given(token, i) : Expr(dots(i));
    for (const Expr& i : parallel(1))
      norm_factors(token + i) = norm_factor(dots(count), streams.columns(), eps);
  });
  return kernel.finish();
}

Kernel PreFactorsRecipe::build() const {
  const Factors places{mixes};
  KernelBuilder kernel("mhc_pre_factors");
  const SplitParameters p(kernel, mixes);
  const Expr tokens = kernel.dynamic("tokens");
  const Tensor all_mixes = kernel.input("mixes", f32, {tokens, mixes.count()});
  const Tensor d_mixes = kernel.input("d_mixes", f32, all_mixes.shape());
  const Tensor given = kernel.input("given", f32, all_mixes.shape());
  const Tensor norm_factors = kernel.input("norm_factors", f32, {tokens});
  const Expr columns = kernel.scalar("columns", i32);
  const Tensor factors = kernel.input("factors", f32, {tokens, places.columns()});
  launch_dependent(ceil_div(tokens, kThreads), kThreads, [&](const Expr& block) {
    for (const Expr& i : parallel(kThreads)) {
      const Expr token = block * kThreads + i;
      const Expr r = let("r", norm_factors(token));
      const Element along = var("along", f32);
      for (int n = 0; n < mixes.count(); ++n) {
        const Expr dm = let("dm", d_mixes(token, n) + (has_mixes ? given(token, n) : Expr(0.0)));
        factors(token, n) = r * dm;
        along += dm * all_mixes(token, n);
      }
      for (int n = 0; n < mixes.streams; ++n)
        factors(token, places.of_dy(n)) = p.pre(p.logit(n, all_mixes(token, n)));
      factors(token, places.of_x()) = -(r * along / cast(f32, columns)) * r;
      for (int n = places.of_x() + 1; n < places.columns(); ++n) factors(token, n) = 0.0;
    }
  });
  return kernel.finish();
}

int64_t PreGradientsRecipe::groups(int64_t tokens, int processors) const {
  constexpr int64_t kBlocksPerProcessor = 4;
  const int64_t across = streams.count * pieces(streams.width, columns_per_block(mixes));
  return std::min(pieces(kBlocksPerProcessor * processors, across), pieces(tokens, kTokensPerTrip));
}

Kernel PreGradientsRecipe::build() const {
  const Factors places{mixes};
  const int count = mixes.count();
  const int width = columns_per_block(mixes);
  KernelBuilder kernel("mhc_pre_backward");
  const Expr tokens = kernel.dynamic("tokens");
  const Expr groups = kernel.dynamic("groups");
  const Tensor x = streams.declare(kernel, "x", tokens);
  const Tensor dy = declare_rows(kernel, "dy", streams.type, tokens, streams.width);
  const Tensor weight = kernel.input("weight", f32, {count, streams.count, streams.width});
  const Tensor factors = kernel.input("factors", f32, {tokens, places.columns()});
  const Tensor dx = streams.declare(kernel, "dx", tokens);
  const Tensor dw = kernel.input("dw", f32, {groups, count, streams.count, streams.width});

  const int64_t across = streams.count * pieces(streams.width, width);
  for (auto [block, group] : grid({across, groups}, {.threads = kThreads})) {
    const Expr stream = block % streams.count;
    const Expr left = block / streams.count * width;
    const Slice columns{left, left + width};
    const Tile rows = fragment("weight_rows", f32, {count, width});
    const Tile sums = fragment("dw_rows", f32, {count, width});
    for (const Tile& each : {rows, sums}) {
      place_elements(each, [&](const std::vector<Expr>& at, const Expr& /*replica*/) {
        return at[1] / (width / kThreads);
      });
    }
    copy(weight.at(all, stream, columns), rows);
    clear(sums);
    const Tile x_tile = shared("x_tile", streams.type, {kTokensPerTrip, width});
    const Tile dy_tile = shared("dy_tile", streams.type, {kTokensPerTrip, width});
    const Tile by = shared("factor_tile", f32, {kTokensPerTrip, places.columns()});
    const Expr trips = ceil_div(ceil_div(tokens, kTokensPerTrip) - group, groups);
    for (const Expr& trip : pipelined(trips, {.stages = 2})) {
      const Expr top = (trip * groups + group) * kTokensPerTrip;
      copy(x.at(Slice{top, top + kTokensPerTrip}, stream, columns), x_tile);
      copy(dy.at(top, left), dy_tile);
      copy(factors.at(top, 0), by);
      for (const Expr& i : serial(kTokensPerTrip)) {
        const Tile value = fragment("value", f32, {width});
        const Tile sum = fragment("sum", f32, {width});
        for (const Expr& j : parallel(width)) {
          value(j) = x_tile(i, j);
          sum(j) = value(j) * by(i, places.of_x()) +
                   cast(f32, dy_tile(i, j)) * by(i, places.of_dy(stream));
        }
        for (const Expr& n : unrolled(count)) {
          for (const Expr& j : parallel(width)) {
            sum(j) += by(i, n) * rows(n, j);
            sums(n, j) += by(i, n) * value(j);
          }
        }
        copy(sum, dx.at(top + i, stream, left));
      }
    }
    copy(sums, dw.at(group, all, stream, columns));
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
