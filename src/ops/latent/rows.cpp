#include "ops/latent/rows.h"

#include "support/integers.h"

namespace tilewright::ops {

int LatentTile::padded(int columns) {
  return static_cast<int>(round_up(columns, columns > 256 ? 128 : 32));
}

LatentTile::LatentTile(const std::string& name, const LatentForm& form, int rows, Type type,
                       Allocate allocate) {
  const auto add = [&](const std::string& own, int left, int columns) {
    if (columns > 0)
      pieces.push_back({left, columns, allocate(own, type, {rows, padded(columns)}, {})});
  };
  add(name, 0, form.value_dim);
  add(name + "_tail", form.value_dim, form.dim() - form.value_dim);
}

int LatentTile::width(const LatentForm& form) {
  return padded(form.value_dim) + padded(form.dim() - form.value_dim);
}

void LatentTile::gather(const Cache& from, const Locate& locate, bool ahead) const {
  const RowFormat& format = from.form.format;
  const Expr& rows = values().shape()[0];
  const Tile offsets = shared("offsets", i64, {rows});
  const Tile of_scales = format.has_scales_inside ? offsets : shared("scales_offsets", i64, {rows});
  for (const Expr& i : parallel(rows)) {
    const Cache::Row row = locate(i);
    offsets(i) = select(row.is_valid, row.offset, -1);
    if (!format.has_scales_inside) of_scales(i) = select(row.is_valid, row.scales_offset, -1);
  }
  const auto row_at = [&](const Expr& i) { return Cache::Row{offsets(i), of_scales(i)}; };

  for (const Piece& piece : pieces) {
    const auto width = static_cast<int>(*piece.tile.shape()[1].as_int());
    const int coded = std::clamp(format.coded - piece.left, 0, piece.columns);
    const auto load = [&](int first, int end, const auto& value) {
      if (first == end) return;
      for (auto [i, d] : parallel(rows, end - first))
        piece.tile(i, first + d) = value(row_at(i), piece.left + first + d);
    };
    if (width > piece.columns) clear(piece.tile.at(all, Slice{piece.columns, width}));
    load(0, coded, [&](const Cache::Row& row, const Expr& column) {
      const Expr scale = format.group > 0 ? Expr(from.scale(row, column / format.group)) : 1.0;
      return from.decoded(from.code(row, column), scale);
    });
    if (!ahead || from.form.grain < 16 || (piece.left + coded) % 8 != 0 || piece.columns % 8 != 0) {
      load(coded, piece.columns,
           [&](const Cache::Row& row, const Expr& column) { return from.uncoded(row, column); });
      continue;
    }
    // Eight threads copy 128 bytes of a row at a time.
    for (auto [i, lane] : parallel(rows, 8)) {
      const Cache::Row row{let("offset", offsets(i))};
      for (int left = coded; left < piece.columns; left += 64) {
        const Expr d = left + 8 * lane;
        for (Taken _ : when(d < piece.columns))
          start_thread_copy(from.uncoded(row, piece.left + d), piece.tile(i, d), 8);
      }
    }
  }
  if (ahead) close_copy_group();
}

void LatentTile::multiply(const LatentTile& other, const Tile& into) const {
  for (size_t i = 0; i < pieces.size(); ++i)
    gemm(pieces[i].tile, other.pieces[i].tile, into, {.transpose_b = true, .clear = i == 0});
}

}  // namespace tilewright::ops
