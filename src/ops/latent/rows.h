// The shared tiles of latent attention's plain kernels.
#pragma once

#include "ops/latent/operands.h"

namespace tilewright::ops {

/// Whole rows, as one tile for the columns that are values and one for any others. Both are padded
/// with zeros.
class LatentTile {
 public:
  using Locate = std::function<Cache::Row(const Expr& i)>;
  /// Shared, or fragments.
  using Allocate = Tile(std::string, Type, std::vector<Expr>, const Loc&);

  struct Piece {
    int left, columns;
    Tile tile;
  };

  LatentTile(const std::string& name, const LatentForm& form, int rows, Type type,
             Allocate allocate = shared);

  /// So that two warpgroups can each take half.
  static int padded(int columns);
  /// The columns of all pieces, with their padding.
  static int width(const LatentForm& form);
  const Tile& values() const { return pieces[0].tile; }

  /// An invalid row is zeros. With `ahead`, the loads may only start, and close a group of copies.
  void gather(const Cache& from, const Locate& locate, bool ahead = false) const;
  /// Each row's products with each of `other`'s.
  void multiply(const LatentTile& other, const Tile& into) const;

  std::vector<Piece> pieces;
};

/// How many rows of `q` and keys a block holds at once.
struct LatentTiling {
  int rows, keys;

  bool operator==(const LatentTiling&) const = default;
};

}  // namespace tilewright::ops
