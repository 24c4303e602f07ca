#include "ops/parameters.h"
#include "ops/tensors.h"
#include "support/check.h"

namespace tilewright::ops {
namespace {

constexpr int64_t kWidestHead = 2048;

struct RopeRecipe {
  Type type, of_positions;
  int columns, pairs;
  bool is_interleaved;

  Kernel build() const {
    KernelBuilder kernel("rope");
    const Expr tokens = kernel.dynamic("tokens");
    const Expr heads = kernel.dynamic("heads");
    const Tensor x =
        kernel.input("x", type, {tokens, heads, columns},
                     {kernel.dynamic("by_token", i64), kernel.dynamic("by_head", i64), 1});
    const Tensor positions = kernel.input("positions", of_positions, {kernel.dynamic("period")});
    const Tensor frequencies = kernel.input("frequencies", f32, {pairs});
    const Tensor y = kernel.input("y", type, {tokens, heads, columns});
    launch_dependent(tokens, 128, [&](const Expr& token) {
      const Tile cosines = shared("cosines", f32, {pairs});
      const Tile sines = shared("sines", f32, {pairs});
      const Expr position = let("position", cast(f32, positions(token % positions.shape()[0])));
      for (const Expr& p : parallel(pairs)) {
        const Expr angle = let("angle", position * frequencies(p));
        cosines(p) = cos(angle);
        sines(p) = sin(angle);
      }
      for (auto [head, p] : parallel(heads, pairs)) {
        const Expr first = is_interleaved ? 2 * p : p;
        const Expr second = first + (is_interleaved ? 1 : pairs);
        const Expr a = let("a", cast(f32, x(token, head, first)));
        const Expr b = let("b", cast(f32, x(token, head, second)));
        y(token, head, first) = a * cosines(p) - b * sines(p);
        y(token, head, second) = b * cosines(p) + a * sines(p);
      }
      if (columns == 2 * pairs) return;
      for (auto [head, j] : parallel(heads, columns - 2 * pairs))
        y(token, head, 2 * pairs + j) = x(token, head, 2 * pairs + j);
    });
    return kernel.finish();
  }
  bool operator==(const RopeRecipe&) const = default;
};

}  // namespace

Array rope(const TensorView& x, const TensorView& positions, const TensorView& frequencies,
           const RopeOptions& options, const LaunchOptions& launch, const Loc& loc) {
  Call call("rope", x, launch, loc);
  call.expect_usable("x", x, kFloats);
  if (x.shape.size() < 3) expect_rank(call, "x", x, 3, "tokens x heads x columns");
  const int64_t columns = x.shape.back();
  call.expect_within("x.shape[-1]", columns, 2, kWidestHead);
  const Strided places = call.dense(call.matrix("positions", positions, kIndices));
  const Shape of_tokens(x.shape.begin(), x.shape.end() - 2);
  TensorView unbatched = positions;
  while (unbatched.shape.size() > 1 && unbatched.shape[0] == 1)
    unbatched.shape = unbatched.shape.subspan(1);
  const auto given = std::min(std::ssize(unbatched.shape), std::ssize(of_tokens));
  call.expect_shape("positions", unbatched, {of_tokens.end() - given, of_tokens.end()},
                    "one for each token");
  expect_rank(call, "frequencies", frequencies, 1, "a vector");
  call.expect_type("frequencies", frequencies.type, std::array{f32});
  const int64_t pairs = frequencies.shape[0];
  call.expect_within("len(frequencies)", pairs, 1, columns / 2);
  const Strided rates = call.vector("frequencies", frequencies, pairs);

  Array y = call.output(x.type, with_columns(x, columns));
  if (as_matrix(y).is_empty()) return y;
  const Strided from = by_token(call, "x", x, as_matrix(y).rows() / x.shape[of_tokens.size()]);
  call.launch(RopeRecipe{x.type, positions.type, static_cast<int>(columns), static_cast<int>(pairs),
                         options.interleaved},
              {from, places.flat(), rates, shaped(y, {from.shape[0], from.shape[1], columns})});
  return y;
}

}  // namespace tilewright::ops
