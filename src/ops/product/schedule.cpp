#include "ops/product/schedule.h"

#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

thread_local std::optional<Schedule> forced;

}  // namespace

Schedule choose_schedule(const Product& product, Sizes sizes, int processors) {
  Tiling t{128, 256};
  if (sizes.m <= 128)
    t = {sizes.m <= 4 && product.unquantised ? 4 : sizes.m <= 8 ? 8 : sizes.m <= 64 ? 64 : 128, 64};
  if (sizes.m > 128 && product.b_scale_rows == 1) t = {128, 128};
  Schedule s = forced.value_or(Schedule{t, -1, -1});
  if (product.unquantised) s.tiling.rows = sizes.m <= 4 ? 4 : 8;
  t = s.tiling;
  const RingRecipe recipe{product, t};
  if (!recipe.is_possible() || pieces(sizes.k, recipe.depth()) < t.split)
    throw ArgumentError(Loc::unknown(), "impossible tiling");
  const int64_t tiles = pieces(sizes.m, t.rows) * pieces(sizes.n, t.columns);
  if (s.blocks < 0) s.blocks = pieces(tiles, pieces(tiles, processors * t.residents));
  s.blocks = std::min(s.blocks, tiles);
  if (s.lead < 0) s.lead = 4;
  return s;
}

std::vector<int64_t> telling_row_counts() { return {1, 8, 64, 128, 4096}; }

void force_schedule(const std::optional<Schedule>& schedule) { forced = schedule; }

}  // namespace tilewright::ops
