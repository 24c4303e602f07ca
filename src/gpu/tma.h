// Which copies the tensor memory accelerator can do, and how.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Whether `access` is a corner plus the loop's variables, one to a dimension and in order. Gives
/// the box. Variables of extent 1 need not occur.
std::optional<Region> as_box(const Parallel& loop, const Expr& access, const Facts& facts);

/// A map of the tensor under `corner`, with a box of `rows` along `row_axis` and `columns` along
/// the last dimension, if TMA can address it there. A store needs more than a load.
std::optional<TensorMap> map_tensor(const Expr& corner, int row_axis, int64_t rows, int64_t columns,
                                    int swizzle_bytes, bool stores, const Context& context,
                                    const Facts& facts);
/// The position of `map` in `maps`, to which it is added if it is new.
Expr intern(const TensorMap& map, std::vector<TensorMap>& maps);
/// From the innermost dimension.
std::vector<Expr> tma_coordinates(const Expr& address);

/// The blocks that all make one load. The first and the last of them ask for its boxes in turn.
struct Multicast {
  Expr ranks, own;  ///< Masks.
};

/// A parallel loop that is a copy between global and shared memory, as a nest of TMA boxes.
struct TmaCopy {
  TensorMap map;
  bool stores;
  std::vector<Expr> vars;
  std::vector<Expr> extents;
  Expr global;  ///< The corners of one box.
  Expr shared;
  int64_t bytes;
  Eviction eviction;
  bool by_hand;

  /// The instructions, for one thread. A load signals `barrier`.
  Block issue(const Expr& barrier, std::vector<TensorMap>& maps, const Loc& loc,
              const std::optional<Multicast>& cast_to = {}) const;
};
std::optional<TmaCopy> as_tma_copy(const Stmt& stmt, const Context& context, const Facts& facts);

}  // namespace tilewright
