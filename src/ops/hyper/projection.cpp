#include "ops/hyper/projection.h"

#include <algorithm>

#include "ops/parameters.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

/// Two `bf16` tiles that add up to `whole`: exactly, if that is `f16`.
std::vector<Tile> in_two_parts(const std::string& name, const Tile& whole) {
  const Tile high = shared(name + "_high", bf16, whole.shape());
  const Tile low = shared(name + "_low", bf16, whole.shape());
  for (auto [i, j] : parallel(whole.shape()[0], whole.shape()[1])) {
    high(i, j) = whole(i, j);
    low(i, j) = low_part(whole(i, j));
  }
  return {high, low};
}

}  // namespace

int64_t ProjectionRecipe::parts(int64_t tokens, int processors) const {
  const int64_t most = std::min(kMostParts, pieces(streams.columns(), kDepth));
  return std::clamp<int64_t>(2 * processors / pieces(tokens, rows()), 1, most);
}

Kernel ProjectionRecipe::build() const {
  const int count = mixes.count();
  const auto padded = static_cast<int>(round_up(count, 8));
  KernelBuilder kernel("mhc_projection");
  const Expr tokens = kernel.dynamic("tokens");
  const Expr parts = kernel.dynamic("parts");
  const Tensor x = declare_rows(kernel, "x", streams.type, tokens, streams.columns());
  const Tensor weight = kernel.input("weight", f32, {count, streams.columns()});
  const Tensor sums = kernel.input("sums", f32, {tokens, parts, mixes.sum_columns()});
  const int64_t steps = pieces(streams.columns(), kDepth);

  for (auto [block, part] : grid({ceil_div(tokens, rows()), parts}, {.threads = 128})) {
    allow_next_launch();
    wait_for_previous_launch();
    const Expr top = block * rows();
    const Tile x_tile = shared("x_tile", is_on_host ? f32 : streams.type, {rows(), kDepth});
    const Tile w_tile = shared("w_tile", f32, {padded, kDepth});
    const Tile products = fragment("products", f32, {rows(), padded});
    const Tile squares = fragment("squares", f32, {rows()});
    clear(products);
    clear(squares);
    for (const Expr& trip : pipelined(ceil_div(steps - part, parts), {.stages = 3})) {
      const Expr left = (trip * parts + part) * kDepth;
      copy(x.at(top, left), x_tile);
      copy(weight.at(0, left), w_tile);
      const std::vector<Tile> xs =
          x_tile.type() == f16 ? in_two_parts("x", x_tile) : std::vector{x_tile};
      const std::vector<Tile> ws = is_on_host ? std::vector{w_tile} : in_two_parts("w", w_tile);
      // The tensor cores round towards zero, which a long sum would show.
      const Tile of_step = fragment("of_step", f32, {rows(), padded});
      clear(of_step);
      for (const Tile& a : xs) {
        for (const Tile& b : ws) gemm(a, b, of_step, {.transpose_b = true});
      }
      for (auto [i, n] : parallel(rows(), padded)) products(i, n) += of_step(i, n);
      const Tile terms = fragment("terms", f32, {rows(), kDepth});
      for (auto [i, j] : parallel(rows(), kDepth))
        terms(i, j) = cast(f32, x_tile(i, j)) * cast(f32, x_tile(i, j));
      reduce_sum(terms, squares, {.clear = false});
    }
    for (const Expr& i : parallel(rows())) sums(top + i, part, 0) = squares(i);
    for (auto [i, n] : parallel(rows(), padded)) sums(top + i, part, 1 + n) = products(i, n);
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
