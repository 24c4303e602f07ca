#include "ops/product/schedule.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "ops/product/cost.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

constexpr std::array kFewRows{4, 8, 16, 32, 48, 64, 96};
constexpr int64_t kRowStep = 64;
constexpr int64_t kMostTellingRows = 16384;
constexpr int64_t kMostGridColumns = 65535;
constexpr int kUsualLead = 4;
/// It suits any product whose rows are already quantised.
constexpr Tiling kFallback{128, 128};

thread_local std::optional<Schedule> forced;

/// The number of rows that stands for `rows` when a tiling is chosen.
int64_t telling(int64_t rows) {
  const auto* few = std::ranges::lower_bound(kFewRows, rows);
  return few != kFewRows.end() ? *few : std::min(round_up(rows, kRowStep), kMostTellingRows);
}

/// Those that can be the fastest for so many rows, as measurements of a wider range show.
std::vector<Tiling> candidates(const Product& product, int64_t m) {
  std::vector<Tiling> found;
  const auto add = [&](int rows, std::initializer_list<int> widths,
                       std::initializer_list<int> splits, std::initializer_list<int> residents) {
    for (const int columns : widths) {
      for (const int split : splits) {
        for (const int count : residents) found.push_back({rows, columns, split, count});
      }
    }
  };
  if (m < 64) {
    const int rows = static_cast<int>(product.unquantised ? m : std::max<int64_t>(m, 8));
    // Each block quantises all the rows, so more of them call for fewer blocks.
    for (const int columns : {64, 128}) {
      if (columns == 64 && product.unquantised && m > 4) continue;
      add(rows, {columns}, {1, 2, 3, 4, 8}, {2});
      add(rows, {columns}, {1}, {3});
    }
  }
  for (int residents = 1; residents <= (m <= 256 ? 2 : 1) && m >= 32; ++residents) {
    add(64, {32, 48, 64, 96, 112, 128, 192}, {1}, {residents});
    add(64, {64, 128}, {2, 3, 4, 8}, {residents});
    if (m <= 64) continue;
    add(128, {48, 64, 96, 128, 160, 192, 224, 256}, {1}, {residents});
    add(128, {64, 128, 192}, {2, 3, 4, 8}, {residents});
  }
  return found;
}

bool fits(const RingRecipe& recipe, Sizes sizes) {
  const Tiling& t = recipe.tiling;
  return recipe.is_possible() && pieces(sizes.k, recipe.depth()) >= t.split &&
         (t.is_persistent() || pieces(sizes.n, t.columns) <= kMostGridColumns);
}

Tiling fastest(const Product& product, Sizes sizes, int processors) {
  Tiling best = kFallback;
  double least = std::numeric_limits<double>::infinity();
  for (const Tiling& t : candidates(product, sizes.m)) {
    const RingRecipe recipe{product, t};
    const int64_t blocks = pieces(sizes.m, t.rows) * pieces(sizes.n, t.columns) * t.split;
    const bool splits_in_vain =
        t.split > 1 && blocks > int64_t{processors} * (sizes.m <= 128 ? 2 : 1);
    if (splits_in_vain || !fits(recipe, sizes)) continue;
    if (const double time = estimate_microseconds(recipe, sizes, processors); time < least)
      best = t, least = time;
  }
  return best;
}

Tiling remembered(const Product& product, Sizes sizes, int processors) {
  constexpr size_t kMostRemembered = 4096;
  thread_local std::multimap<std::array<int64_t, 4>, RingRecipe> chosen;
  const std::array<int64_t, 4> key{sizes.m, sizes.n, sizes.k, processors};
  for (auto [each, end] = chosen.equal_range(key); each != end; ++each) {
    if (each->second.product == product) return each->second.tiling;
  }
  if (chosen.size() == kMostRemembered) chosen.clear();
  return chosen.emplace(key, RingRecipe{product, fastest(product, sizes, processors)})
      ->second.tiling;
}

/// About 1.5 ms of FP8, in rows whose tiles fill every round.
int64_t rows_at_once(const Tiling& t, Sizes sizes, int processors) {
  constexpr int64_t kProducts = 1'000'000'000'000;
  const int64_t unit = t.rows * (processors / std::gcd(processors, pieces(sizes.n, t.columns)));
  return unit * std::max<int64_t>(kProducts / sizes.n / sizes.k / unit, 1);
}

}  // namespace

Schedule choose_schedule(const Product& product, Sizes sizes, int processors) {
  Schedule schedule = forced.value_or(Schedule{{}, -1, -1});
  Tiling& t = schedule.tiling;
  if (forced) {
    if (product.unquantised) t.rows = static_cast<int>(telling(sizes.m));
    if (!fits({product, t}, sizes))
      throw ArgumentError(Loc::unknown(), "the forced tiling does not suit this product");
  } else {
    t = remembered(product, {telling(sizes.m), sizes.n, sizes.k}, processors);
  }
  // More blocks than the rounds need would only take power from the others.
  const int64_t tiles = pieces(sizes.m, t.rows) * pieces(sizes.n, t.columns);
  if (schedule.blocks < 0) schedule.blocks = pieces(tiles, pieces(tiles, processors));
  schedule.blocks = std::min(schedule.blocks, tiles);
  if (schedule.lead < 0) schedule.lead = kUsualLead;
  if (schedule.rows_at_once < 0)
    schedule.rows_at_once = t.is_persistent() ? rows_at_once(t, sizes, processors) : sizes.m;
  return schedule;
}

std::vector<int64_t> telling_row_counts() {
  std::vector<int64_t> counts{kFewRows.front()};
  while (counts.back() < kMostTellingRows) counts.push_back(telling(counts.back() + 1));
  return counts;
}

void force_schedule(const std::optional<Schedule>& schedule) { forced = schedule; }

}  // namespace tilewright::ops
