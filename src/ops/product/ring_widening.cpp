#include "ops/product/ring.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

/// Of the four threads that share a row of an operand in registers.
Expr one_of_four(const Expr& row, const Expr& which) {
  return row / 16 * kWarpSize + row % 8 * 4 + which;
}

/// A fragment with some of a slot's numbers for groups.
Tile groups_of(const Tile& staged, const Expr& slot, const Woven& woven, int start) {
  const Expr& columns = staged.shape().back();
  const int group = woven.group;
  Tile held = fragment("of_groups", staged.type(), {columns, woven.stretch() / group});
  place_elements(
      held, [](const std::vector<Expr>& at, const Expr& copy) { return one_of_four(at[0], copy); },
      4);
  for (auto [i, each] : parallel(columns, woven.stretch() / group))
    held(i, each) = staged(slot, start / group + each, i);
  return held;
}

}  // namespace

Stretch::Stretch(const RingBlock& block, const Expr& slot, int start)
    : woven_(*block.product.woven),
      words_(fragment("words", u32, {block.tiling.columns, Woven::kPadding})) {
  place_elements(words_, [](const std::vector<Expr>& at, const Expr& /*copy*/) {
    return one_of_four(at[0], at[1] % 4);
  });
  copy(block.b_tiles.at(slot, 0, start / woven_.per_word()), words_);
  if (woven_.group > 0) scales_ = groups_of(block.group_scales, slot, woven_, start);
  if (woven_.has_zeros()) zeros_ = groups_of(block.group_zeros, slot, woven_, start);
}

void Stretch::widen(int piece, const Tile& into) const {
  const int lanes = woven_.lanes();
  const int length = woven_.stretch() / 2;
  for (auto [i, j] : parallel(into.shape()[0], length / lanes)) {
    const Expr k = piece * length + j * lanes;
    Woven::Source source{words_(i, woven_.word_of(k))};
    if (scales_) source.scale = (*scales_)(i, k / woven_.group);
    if (zeros_) source.zero = (*zeros_)(i, k / woven_.group);
    const Expr values = let("values", woven_.widen(into.type(), source, k));
    for (int lane = 0; lane < lanes; ++lane) into(i, j * lanes + lane) = lane_of(values, lane);
  }
}

}  // namespace tilewright::ops
