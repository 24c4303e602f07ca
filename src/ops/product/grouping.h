// Which rows of a product belong to which expert.
#pragma once

#include <map>

#include "ops/call.h"

namespace tilewright::ops {

/// The kernels of a product take a *list of tiles*, whose first row holds their number. Each other
/// row holds a tile's expert, its first row and the row after its last.
enum TileField : uint8_t { kExpert, kTop, kBottom, kTileFields = 4 };

/// It has counts, or the expert of each row. Whatever they hold, no tile lies outside the rows.
struct Grouping {
  int64_t experts;
  int64_t expected_rows;  ///< Of an expert that has any.
  Strided counts, row_experts;
  /// With counts: how many rows each expert has room for, unless theirs lie back to back.
  std::optional<int64_t> room;
  /// The lists that have been made, by the rows of a tile.
  std::map<int64_t, Strided> lists;

  Strided list_tiles(Call& call, int64_t rows, int64_t tile_rows);
  /// There are no more, unless an expert's rows are scattered.
  int64_t usual_tiles(int64_t rows, int64_t tile_rows) const;
};

}  // namespace tilewright::ops
