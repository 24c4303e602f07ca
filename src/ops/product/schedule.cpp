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
constexpr int kWideningLead = 2;  ///< Its steps take longer.

thread_local std::optional<Schedule> forced;

/// The number of rows that stands for `rows` when a tiling is chosen.
int64_t telling(int64_t rows) {
  const auto* few = std::ranges::lower_bound(kFewRows, rows);
  return few != kFewRows.end() ? *few : std::min(round_up(rows, kRowStep), kMostTellingRows);
}

/// Any tiling, in the form that the product needs.
Tiling adapted(Tiling t, const Product& product) {
  t.widens = product.woven.has_value();
  return t;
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
  if (product.woven) {
    if (m < 64) add(static_cast<int>(std::max<int64_t>(m, 8)), {64, 128}, {1, 2, 3, 4, 8}, {1, 2});
    for (const int rows : {64, 96, 128, 160, 192, 256}) {
      if (m < 64 || rows >= m + 32) continue;
      add(rows, {64, 128}, {1, 2, 3, 4, 8}, {1});
      if (rows <= 96) add(rows, {64}, {1, 2, 4}, {2});
    }
    for (Tiling& t : found) t.widens = true;
    return found;
  }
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
  if (product.is_scaled() || m <= 128) return found;
  add(64, {80}, {1}, {1});
  add(128, {80, 112, 144, 176, 208, 240}, {1}, {1});
  add(192, {64, 80, 96, 112, 128, 144, 160, 176, 192}, {1}, {1});
  for (const Tiling& t : std::vector(found)) {
    if (t.split > 1 || t.residents > 1) continue;
    for (const auto& [tall, wide] : {std::pair{2, 1}, {1, 2}, {2, 2}})
      found.push_back({t.rows, t.columns, 1, 1, tall, wide});
  }
  return found;
}

/// A cluster pays only where blocks are few: by dividing K, or by sparing L2 when all are busy.
bool is_worth_its_cluster(const Tiling& t, const Sizes& sizes, int processors) {
  const int64_t tiles = pieces(sizes.m, t.rows) * pieces(sizes.n, t.columns);
  if (t.split > 1) return tiles * t.split <= int64_t{processors} * (sizes.m <= 128 ? 2 : 1);
  const int64_t rounds = t.neighbours() == 2 ? 2 : 1;
  const int64_t most = rounds * clusters_at_once(t, processors) * t.neighbours();
  return t.neighbours() == 1 || (2 * tiles > processors && tiles <= most);
}

bool fits(const RingRecipe& recipe, const Sizes& sizes) {
  const Tiling& t = recipe.tiling;
  return recipe.is_possible() && pieces(sizes.k, recipe.depth()) >= t.split &&
         (recipe.has_rounds() || pieces(sizes.n, t.columns) <= kMostGridColumns);
}

Tiling fastest(const Product& product, const Sizes& sizes, int processors) {
  Tiling best = adapted({128, 128}, product);  // It suits all but rows that are not yet quantised.
  double least = std::numeric_limits<double>::infinity();
  for (const Tiling& t : candidates(product, sizes.m)) {
    const RingRecipe recipe{product, t};
    if (!is_worth_its_cluster(t, sizes, processors) || !fits(recipe, sizes)) continue;
    if (const double time = estimate_microseconds(recipe, sizes, processors); time < least)
      best = t, least = time;
  }
  return best;
}

Tiling remembered(const Product& product, const Sizes& sizes, int processors) {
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
int64_t rows_at_once(const Tiling& t, const Sizes& sizes, int processors) {
  constexpr int64_t kProducts = 1'000'000'000'000;
  const int64_t clusters = clusters_at_once(t, processors);
  const int64_t across = t.clusters(sizes.m, sizes.n)[1];
  const int64_t unit = clusters / std::gcd(clusters, across) * t.rows * t.tall;
  return unit * std::max<int64_t>(kProducts / sizes.n / sizes.k / unit, 1);
}

/// Many small pieces of work keep memory busy to the end. Widening has less time for their sums.
Tiling for_few_rows(const Product& product, int rows, int64_t depth, bool are_many) {
  const bool is_wide = depth <= 512 || (product.woven && rows == 64 && are_many);
  const bool splits = depth >= 2048 && rows <= (product.woven ? 16 : 32);
  Tiling t = adapted({rows, is_wide ? 128 : 64, splits ? 2 : 1, 2}, product);
  if (!product.woven && !is_wide && rows <= 32) t.residents = 3;
  while (!RingRecipe{product, t}.is_possible() && t.residents > 1) --t.residents;
  return t;
}

/// Reading an expert's weight twice costs more than some empty rows, so a tile has rows to spare.
Tiling for_experts(const Product& product, const Sizes& sizes, int64_t experts, int processors) {
  const auto is_enough = [&](int columns) {
    return experts * pieces(sizes.n, columns) * pieces(sizes.m, 128) >= processors;
  };
  for (const int rows : {16, 32, 64}) {
    if (sizes.m + sizes.m / 2 <= rows) return for_few_rows(product, rows, sizes.k, is_enough(128));
  }
  if (product.woven) return adapted({sizes.m >= 384 ? 256 : 128, 128}, product);
  const bool is_wide = is_enough(256) && round_up(sizes.n, 256) <= sizes.n + sizes.n / 8;
  const Tiling wide{128, 256};
  return is_wide && RingRecipe{product, wide}.is_possible() ? wide : Tiling{128, 128};
}

void check_forced(const Product& product, const Tiling& t, const Sizes& sizes) {
  if (!fits({product, t}, sizes))
    throw ArgumentError(Loc::unknown(), "the forced tiling does not suit this product");
}

}  // namespace

Schedule choose_grouped_schedule(const Product& product, const Sizes& sizes, int64_t experts,
                                 int processors) {
  Schedule schedule = forced.value_or(Schedule{{}, -1, -1});
  Tiling& t = schedule.tiling;
  t = forced ? adapted(t, product) : for_experts(product, sizes, experts, processors);
  if (forced) check_forced(product, t, sizes);
  if (schedule.clusters < 0) schedule.clusters = clusters_at_once(t, processors * t.residents);
  if (schedule.lead < 0) schedule.lead = kUsualLead;
  return schedule;
}

Schedule choose_schedule(const Product& product, const Sizes& sizes, int processors) {
  Schedule schedule = forced.value_or(Schedule{{}, -1, -1});
  Tiling& t = schedule.tiling;
  if (forced) {
    if (product.unquantised) t.rows = static_cast<int>(telling(sizes.m));
    t = adapted(t, product);
    check_forced(product, t, sizes);
  } else {
    t = remembered(product, {telling(sizes.m), sizes.n, sizes.k}, processors);
  }
  // More blocks than the rounds need would only take power from the others.
  const auto [down, across] = t.clusters(sizes.m, sizes.n);
  const int64_t places = down * across;
  if (schedule.clusters < 0)
    schedule.clusters = pieces(places, pieces(places, clusters_at_once(t, processors)));
  schedule.clusters = std::min(schedule.clusters, places);
  if (schedule.lead < 0) schedule.lead = product.woven ? kWideningLead : kUsualLead;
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
