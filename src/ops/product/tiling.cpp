#include "ops/product/tiling.h"

#include <numeric>
#include <set>

#include "support/integers.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

constexpr int kMostStages = 20;

/// What the compiler sets aside for each warp that stores accumulators by TMA.
int staging_bytes(const RingRecipe& recipe) {
  std::set<int> widths;
  for (const int chunk : recipe.chunks())
    widths.insert(std::gcd(128, chunk * recipe.product.out.bytes()));
  return 2 * 16 * std::accumulate(widths.begin(), widths.end(), 0);
}

}  // namespace

int Tiling::consumers() const { return (is_swapped() ? columns : rows) / 64 * kWarpgroupSize; }

int Tiling::share() const { return static_cast<int>(round_up(pieces(columns, split), 8)); }

int RingRecipe::scale_span() const {
  return product.woven ? 1 : std::gcd(chunks()[0], product.b_scale_rows);
}

std::vector<int> RingRecipe::chunks() const {
  // Scaled products pass through registers of their own, which a wide tile has no room for.
  if (product.is_scaled() && tiling.rows == 128 && tiling.columns > 192)
    return {tiling.columns / 2, tiling.columns / 2};
  return {tiling.columns};
}

int RingRecipe::threads() const { return tiling.consumers() + kWarpgroupSize; }

int RingRecipe::groups() const {
  return product.woven && product.woven->group > 0 ? depth() / product.woven->group : 0;
}

int RingRecipe::stage_bytes() const {
  constexpr int kBarriers = 16;
  const int of_a = a_rows() * depth() * product.operand.bytes();
  if (const std::optional<Woven>& woven = product.woven) {
    const int of_groups = std::max(groups(), 2) * (woven->scale.bytes() + int{woven->has_zeros()});
    const int factors = (product.has_row_factors ? a_rows() : 0) +
                        (product.has_column_factors ? tiling.columns : 0);
    return of_a + tiling.columns * (depth() * woven->bits() / 8 + of_groups) + 4 * factors +
           kBarriers;
  }
  const int scales = product.is_scaled() ? a_rows() + tiling.columns / scale_span() : 0;
  return of_a + 128 * tiling.columns + 4 * scales + kBarriers;
}

int RingRecipe::stages() const {
  constexpr int kReserved = 1024;  // For each resident block.
  constexpr int kAlignments = 256;
  int64_t room = (Gpu().shared_bytes() + kReserved) / tiling.residents - kReserved - kAlignments;
  if (tiling.split > 1) {
    room -= int64_t{4} * inboxes() * tiling.split * tiling.share() * a_rows();
  } else if (!tiling.is_swapped()) {
    room -= int64_t{staging_bytes(*this)} * tiling.consumers() / kWarpSize;
  }
  return static_cast<int>(std::min<int64_t>(room / stage_bytes(), kMostStages));
}

int RingRecipe::registers_needed() const {
  const auto held = [&](int columns) { return a_rows() * columns / tiling.consumers(); };
  const int sums = held(tiling.columns);
  if (!product.is_scaled()) return sums + (product.woven ? 72 : 32);
  const int by_column =
      tiling.is_swapped() ? a_rows() / 4 : tiling.columns / std::max(scale_span(), 4);
  return sums + held(chunks()[0]) + by_column + 32;
}

int RingRecipe::producer_registers() const { return registers_needed() > 216 ? 40 : 56; }

int RingRecipe::registers_available() const {
  const int entry = Gpu::registers(threads() * tiling.residents);
  if (product.unquantised) return entry;
  const int left = entry * threads() - producer_registers() * kWarpgroupSize;
  return std::min(left / tiling.consumers() / 8 * 8, 232);
}

bool RingRecipe::pairs_steps() const {
  const int part = a_rows() * tiling.columns / tiling.consumers();
  return product.is_scaled() && !tiling.is_persistent() && scale_span() > 1 &&
         registers_needed() + part <= registers_available();
}

bool RingRecipe::stores_from_slot() const {
  return tiling.widens && tiling.rows >= 32 && tiling.split == 1 && product.out.bits == 16;
}

bool RingRecipe::is_possible() const {
  const Tiling& t = tiling;
  const bool has_shape =
      t.is_swapped()
          ? (t.rows % 8 == 0 || product.unquantised) && (t.columns == 64 || t.columns == 128)
          : t.rows <= (product.is_scaled() ? 128 : 192) && t.columns % 16 == 0 && t.columns <= 256;
  if (!has_shape) return false;
  // ptxas wants room for one wgmma among the registers that a thread starts with.
  const int of_wgmma = a_rows() * chunks()[0] / t.consumers() + 26;
  return of_wgmma <= Gpu::registers(threads() * t.residents) &&
         (!product.unquantised || t.rows <= 16) && (!product.is_grouped || t.neighbours() == 1) &&
         (t.neighbours() == 1 || (t.split == 1 && !t.is_swapped())) &&
         (t.split - 1) * t.share() < t.columns && stages() >= kFeeders &&
         registers_needed() <= registers_available();
}

}  // namespace tilewright::ops
