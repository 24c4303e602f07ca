// The constants are fitted to what `benchmarks/tilings.py --record` measures, so that the choice
// for each shape loses least against its fastest tiling. Only differences between tilings mean
// anything.
#include "ops/product/cost.h"

#include <cmath>
#include <numeric>

#include "support/integers.h"

namespace tilewright::ops {
namespace {

constexpr double kMemoryBytes = 3e6;  ///< In a microsecond.
/// L2 merges many requests of neighbours anyway, so a multicast spares it only so much of them.
constexpr double kSpared = 0.348;
constexpr double kNeighbours = 0.11;  ///< Microseconds, to start and end together.
// Shares of the whole time.
constexpr double kPair = 0.13;
constexpr double kThirdConsumer = 0.09;

/// Microseconds for a tile, of which some grow with its number of elements.
struct ByArea {
  double fixed, each;

  double operator()(double area) const { return fixed + each * area; }
};

struct Costs {
  ByArea step;           ///< From one step of a block to the next, if nothing is in its way.
  double swapped_row;    ///< More, for each row, if the operands are swapped.
  double tensor_cores;   ///< A multiprocessor's time for a step, for each element of the tile,
  double shared_memory;  ///< and for each row and column.
  double quantised_row;  ///< The feeders' time for a step.
  double latency;        ///< From a slot's release until it is full again.
  double l2_line;        ///< For each row and column of a step, in any block.
  double power;          ///< For each element of a step, in any block. The clock sinks under load.
  double written;        ///< What a byte of the result weighs against one that is read.
  double read_again;  ///< The part of `b` that is gone from L2 when another row of tiles wants it.
  ByArea block;       ///< To fill the ring, and to store.
  ByArea round;       ///< Between the tiles of a persistent block.
  ByArea split;       ///< To add up a cluster's sums.
  double
      narrow_store;  ///< For each element, and each further piece of a line that it is stored in.
  double crowded;    ///< If no block of the next kernel can start before one of these ends.
  double delayed;    ///< If some cannot.
  double paired;     ///< If a cluster is two blocks, and a multiprocessor has room for two.
  // Shares of the whole time, where several rows of tiles read the same columns of `b`.
  double ragged;  ///< If the last column of tiles is empty.
  double busy;    ///< If every multiprocessor has a block.
  double halved;  ///< If two blocks divide K.
};

/// Scaled products of up to 16 rows, of up to 128 and of more; then those without scales, of up to
/// 128 rows and of more.
Costs costs_of(const Product& product, int64_t rows) {
  const size_t column = (product.is_scaled() ? size_t{rows > 16} : 3) + size_t{rows > 128};
  const auto of = [&](std::array<double, 5> row) { return row[column]; };
  return {
      .step = {of({0.0225, 0.118, 0.135, 0.131, 0.147}),
               of({6.5e-7, 7.9e-7, 5.55e-7, 5.05e-7, 2.59e-7})},
      .swapped_row = of({0.0133, 0.0054, 0, 0, 0}),
      .tensor_cores = of({1.3e-7, 6.6e-6, 1.04e-5, 2.00e-5, 1.95e-5}),
      .shared_memory = of({1.38e-3, 1.24e-3, 8.02e-4, 5.30e-6, 3.95e-6}),
      .quantised_row = 0.0336,
      .latency = of({1.45, 1.72, 1.32, 1.35, 1.44}),
      .l2_line = of({5.3e-6, 2.8e-6, 1.05e-5, 1.25e-5, 1.27e-5}),
      .power = of({1.68e-6, 3.2e-7, 6.00e-8, 2.78e-8, 2.56e-8}),
      .written = of({0.04, 2.28, 0.496, 0.2, 0.189}),
      .read_again = of({0, 0.21, 0.0355, 0.301, 0.0366}),
      .block = {of({0.51, 0.32, 0.358, 0.328, 0.0855}),
                of({9.9e-4, 9.3e-5, 2.25e-4, 1.48e-4, 2.13e-4})},
      .round = {of({0, 0, 0.353, 0.195, 0.258}), of({0, 0, 1.64e-5, 2.77e-5, 3.19e-5})},
      .split = {of({0.017, 1.04, 0.562, 0.893, 0.54}),
                of({2.3e-4, 2.6e-4, 2.68e-4, 3.75e-4, 4.68e-4})},
      .narrow_store = of({0, 1.78e-5, 1.91e-5, 1.51e-5, 8.35e-6}),
      .crowded = of({0, 0.44, 0.0946, 1.59, 0.167}),
      .delayed = of({0, 0, 0, 0, 2.58}),
      .paired = of({0.56, 0.51, 0, 0, 0.0985}),
      .ragged = of({0, 0, 0.444, 0.48, 0.467}),
      .busy = of({0, 0, 0.109, 0.095, 0.0419}),
      .halved = of({0, 0, 0.03, 0.123, 0.108}),
  };
}

double real(int64_t count) { return static_cast<double>(count); }

/// Limits that are near each other cost more than the largest alone.
double soft_max(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

/// A woven `b` is bound by the instructions that widen it. One fit serves all its formats.
double estimate_widening(const RingRecipe& recipe, const Sizes& sizes, int processors) {
  constexpr ByArea kIssue{0.0189, 1.72e-4};  // A multiprocessor's time for one wgmma, by its rows.
  constexpr double kChain = 0.0244;          // And a warpgroup's, if it has the tensor cores alone.
  constexpr double kLatency = 1.25;
  constexpr double kL2Byte = 6.87e-8;
  constexpr ByArea kBlock{0.649, 2.21e-4};
  // For each element of a tile: in a persistent block's first and later rounds, and if K is split.
  constexpr double kFirstRound = 2.21e-4;
  constexpr double kRound = 5.9e-5;
  constexpr double kSplit = 3.45e-4;
  // The next launch cannot get ready early where blocks fill a multiprocessor, or one takes it all.
  constexpr double kCrowded = 0.856;
  constexpr double kAlone = 0.383;
  // For each block of a cluster, if all the blocks outnumber the processors.
  constexpr double kLargeCluster = 0.226;
  const Tiling& t = recipe.tiling;
  const auto [down, across] = t.clusters(sizes.m, sizes.n);
  const int64_t blocks = down * across * t.split;
  const int64_t load = pieces(down * across, clusters_at_once(t, processors));
  const double waves = real(pieces(load, t.residents));
  const double steps = real(pieces(pieces(sizes.k, recipe.depth()), t.split));
  const double wgmmas = steps * 4 * recipe.depth() / recipe.piece();
  const double area = t.rows * t.columns;

  double time = soft_max({
      real(load) * t.columns / 64 * wgmmas * kIssue(t.rows),
      waves * wgmmas * kChain,
      waves * steps * kLatency / recipe.stages(),
      real(blocks) * steps * recipe.stage_bytes() * kL2Byte,
  });
  time += t.is_persistent() ? (kFirstRound + (waves - 1) * kRound) * area : waves * kBlock(area);
  if (t.split > 1) time += waves * kSplit * area;
  if (t.split > 2 && blocks > processors) time += kLargeCluster * t.split;
  return time + (load >= t.residents ? kCrowded : 0) + (t.residents == 1 ? kAlone : 0);
}

}  // namespace

/// A cluster lies within one group of 16 or 18 multiprocessors, so some of those are left over.
int64_t clusters_at_once(const Tiling& tiling, int processors) {
  const int size = tiling.cluster();
  const int of_132 = size <= 2 ? 132 : tiling.residents > 1 ? 124 : size == 3 ? 117 : 120;
  return std::max(processors * of_132 / 132 / size, 1);
}

double estimate_microseconds(const RingRecipe& recipe, const Sizes& sizes, int processors) {
  if (recipe.product.woven) return estimate_widening(recipe, sizes, processors);
  const Costs c = costs_of(recipe.product, sizes.m);
  const Tiling& t = recipe.tiling;
  const auto [down, across] = t.clusters(sizes.m, sizes.n);
  const int64_t blocks = down * across * t.cluster();
  // The blocks of the busiest multiprocessor.
  const int64_t load = pieces(down * across, clusters_at_once(t, processors));
  const double waves = real(pieces(load, t.residents));
  const double steps = real(pieces(pieces(sizes.k, recipe.depth()), t.split));
  const double area = recipe.a_rows() * t.columns;
  const double rows = real(std::min<int64_t>(t.rows, sizes.m));
  const double sides = rows + t.columns;
  const double spared = kSpared * (rows * (1 - 1.0 / t.wide) + t.columns * (1 - 1.0 / t.tall));
  const double b_reads = sizes.m > t.rows && !t.is_persistent() ? 1 + c.read_again : 1;
  const double bytes =
      real(sizes.k * recipe.product.operand.bytes()) * (real(sizes.m) + b_reads * real(sizes.n)) +
      c.written * real(sizes.m) * real(sizes.n * recipe.product.out.bytes());

  double time = soft_max({
      steps * waves * (c.step(area) + (t.is_swapped() ? c.swapped_row * recipe.a_rows() : 0)),
      steps * waves * c.latency / recipe.stages(),
      steps * real(load) * (c.tensor_cores * area + c.shared_memory * sides),
      steps * real(load) * (recipe.product.unquantised ? c.quantised_row * t.rows : 0),
      steps * real(blocks) * c.l2_line * (sides - spared),
      steps * real(blocks) * c.power * area,
      bytes / kMemoryBytes,
  });
  time +=
      t.is_persistent() ? c.block.each * area + (waves - 1) * c.round(area) : waves * c.block(area);
  if (t.split > 1) {
    time += waves * c.split(area);
  } else if (!t.is_swapped()) {
    const int piece = std::gcd(128, recipe.chunks()[0] * recipe.product.out.bytes());
    time += waves * c.narrow_store * area * (128.0 / piece - 1);
  }
  if (t.split == 2 && t.residents == 2) time += c.paired;
  if (load >= t.residents) time += c.crowded;
  if (2 * blocks > int64_t{processors} * t.residents) time += c.delayed;
  if (t.neighbours() > 1) time += kNeighbours;
  const double share = 1 + (t.neighbours() == 2 ? kPair : 0) + (t.rows > 128 ? kThirdConsumer : 0);
  if (sizes.m <= t.rows) return time * share;
  const double empty = real(across * t.wide * t.columns - sizes.n) / t.columns;
  return time * (share + c.ragged * empty / std::sqrt(real(across * t.wide)) +
                 c.busy * std::min(real(blocks) / processors, 1.0) + (t.split == 2 ? c.halved : 0));
}

}  // namespace tilewright::ops
