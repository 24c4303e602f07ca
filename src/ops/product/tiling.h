// How Hopper's kernel divides a product among blocks, warpgroups and shared memory.
#pragma once

#include "ops/product/product.h"

namespace tilewright::ops {

struct Sizes {
  int64_t m, n, k;
};

struct Tiling {
  int rows = 0, columns = 0;  ///< Of the output that a block works on.
  int split = 1;              ///< The blocks of a cluster divide K, and add up their sums.
  int residents = 1;          ///< How many blocks share a multiprocessor.
  /// Or a cluster is so many tiles down and across, whose blocks read once what they all need.
  int tall = 1, wide = 1;
  bool widens = false;  ///< Whether `b` passes through registers, as only the 64 rows can.

  int neighbours() const { return tall * wide; }
  int cluster() const { return split * neighbours(); }
  /// The clusters that cover the output, down and across. Some of their tiles may lie outside it.
  template <class Size>
  std::array<Size, 2> clusters(const Size& m, const Size& n) const {
    return {(m + (rows * tall - 1)) / (rows * tall), (n + (columns * wide - 1)) / (columns * wide)};
  }
  /// wgmma has 64 rows and any number of columns, so for other tiles it works on the transpose.
  bool is_swapped() const { return widens || rows % 64 != 0; }
  /// Whether its blocks stay, and overlap their tiles. Smaller ones come and go with their blocks.
  bool is_persistent() const { return rows * columns >= 128 * 128 && split == 1 && residents == 1; }
  int consumers() const;
  /// The columns whose sums each block of a cluster adds up, except perhaps the last.
  int share() const;

  bool operator==(const Tiling&) const = default;
};

/// It takes the `Operands`; the transposed scales of `a`, if it loads them; the least amax; the
/// clusters, if they have rounds; and the lead: how many stages before its last a block lets the
/// next launch start.
struct RingRecipe {
  Product product;
  Tiling tiling;
  /// Whether TMA brings the scales of `a`, which is faster. It needs those of a group side by side.
  bool loads_a_scales = false;

  /// A *piece* is 128 bytes of a row of `a`. A stage holds one, or more of a woven `b`.
  int piece() const { return 128 / product.operand.bytes(); }
  int depth() const { return piece() * (product.woven ? (tiling.rows <= 32 ? 4 : 2) : 1); }
  /// Of a woven `b` in a stage.
  int groups() const;
  int stage_bytes() const;
  /// Whether a block takes one tile after another. Only the device knows how many experts have.
  bool has_rounds() const { return tiling.is_persistent() || product.is_grouped; }
  /// For the sums of a cluster that divides K. One block may be a round ahead of another.
  int inboxes() const { return has_rounds() ? 2 : 1; }
  /// The rows of `a` in shared memory. A kernel that quantises fills only `tiling.rows` of them.
  int a_rows() const { return std::max(tiling.rows, 8); }
  /// The columns of a tile that are sure to have one scale.
  int scale_span() const;
  /// The widths of the pieces that a tile is multiplied in.
  std::vector<int> chunks() const;
  int threads() const;
  int stages() const;
  /// For each thread of a consumer: what it needs, and what it can be given.
  int registers_needed() const;
  int registers_available() const;
  int producer_registers() const;
  /// Whether two steps of scaled products are in flight at once.
  bool pairs_steps() const;
  /// Whether a tile's results are transposed into its last slot, and go on from there by TMA.
  bool stores_from_slot() const;
  bool is_possible() const;

  Kernel build() const;
  bool operator==(const RingRecipe&) const = default;
};

inline constexpr int kFeeders = 3;  ///< Warps.

}  // namespace tilewright::ops
