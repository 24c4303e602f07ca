#include "ops/product/grouping.h"

#include "ops/census.h"
#include "support/integers.h"
#include "tilewright/expert.h"

namespace tilewright::ops {
namespace {

/// Takes the list, the rows of a tile, the counts, the number of rows, and the room or zero.
struct FromCountsRecipe {
  Type index;

  Kernel build() const {
    constexpr int kAtOnce = 256;
    KernelBuilder kernel("tiles_from_counts");
    const Tensor list = kernel.input("list", i32, {kernel.dynamic("capacity"), kTileFields});
    const Expr height = kernel.scalar("tile_rows", i32);
    const Expr experts = kernel.dynamic("experts");
    const Tensor counts = kernel.input("counts", index, {experts});
    const Expr rows = kernel.scalar("rows", i32);
    const Expr room = kernel.scalar("room", i32);

    for ([[maybe_unused]] const Expr& block : grid({1}, {.threads = kAtOnce})) {
      allow_next_launch();
      wait_for_previous_launch();
      const Element rows_before = var("rows_before", i64);
      const Element tiles_before = var("tiles_before", i32);
      for (const Expr& first : serial(0, experts, kAtOnce)) {
        const Tile ends = shared("ends", i64, {kAtOnce});
        const Tile tiles_so_far = shared("tiles_so_far", i32, {kAtOnce});
        const auto count = [&](const Expr& i) {
          return cast(i32, clamp(counts(first + i), 0, select(room > 0, room, rows)));
        };
        const auto top = [&](const Expr& i) {
          const Expr packed = min(rows_before + ends(i) - count(i), rows);
          return cast(i32, select(room > 0, cast(i64, first + i) * room, packed));
        };
        const auto own_rows = [&](const Expr& i) { return clamp(rows - top(i), 0, count(i)); };

        for (const Expr& i : parallel(kAtOnce)) ends(i) = count(i);
        cumsum(ends, ends);
        for (const Expr& i : parallel(kAtOnce)) tiles_so_far(i) = ceil_div(own_rows(i), height);
        cumsum(tiles_so_far, tiles_so_far);
        for (const Expr& i : parallel(kAtOnce)) {
          const Expr start = let("start", top(i));
          const Expr length = let("length", own_rows(i));
          const Expr own = let("own", ceil_div(length, height));
          for (const Expr& tile : serial(own)) {
            const Expr entry = 1 + tiles_before + tiles_so_far(i) - own + tile;
            list(entry, kExpert) = first + i;
            list(entry, kTop) = start + tile * height;
            list(entry, kBottom) = start + min((tile + 1) * height, length);
          }
        }
        rows_before += ends(kAtOnce - 1);
        tiles_before += tiles_so_far(kAtOnce - 1);
      }
      for (Taken _ : when(thread_index() == 0)) list(0, 0) = tiles_before;
    }
    return kernel.finish();
  }
  bool operator==(const FromCountsRecipe&) const = default;
};

/// Takes the list, the rows of a tile, each row's expert, and the number of experts. A tile ends
/// where the expert changes, and at each multiple of its rows.
struct FromRowsRecipe {
  Type index;

  Kernel build() const {
    KernelBuilder kernel("tiles_from_rows");
    const Tensor list = kernel.input("list", i32, {kernel.dynamic("capacity"), kTileFields});
    const Expr height = kernel.scalar("tile_rows", i32);
    const Expr rows = kernel.dynamic("rows");
    const Tensor expert = kernel.input("row_experts", index, {rows});
    const Expr experts = kernel.scalar("experts", i32);

    const auto has_expert = [&](const Expr& i) { return expert(i) >= 0 && expert(i) < experts; };
    const auto is_edge = [&](const Expr& i) {
      return trunc_mod(i, height) == 0 || i == rows || expert(i - 1) != expert(i);
    };
    Census{.buckets = 1,
           .items = rows,
           .belongs = [&](const Expr&, const Expr& i) { return has_expert(i) && is_edge(i); },
           .visit =
               [&](const Expr&, const Expr& i, const Expr& is_top, const Expr& before) {
                 const Expr entry = before + cast(i32, is_top);
                 for (Taken _ : when(is_top))
                   list(entry, kExpert) = expert(i), list(entry, kTop) = i;
                 for (Taken _ : when(has_expert(i) && is_edge(i + 1))) list(entry, kBottom) = i + 1;
               },
           .close = [&](const Expr&, const Expr&, const Expr& end) { list(0, 0) = end; }}
        .launch(kernel);
    return kernel.finish();
  }
  bool operator==(const FromRowsRecipe&) const = default;
};

}  // namespace

int64_t Grouping::usual_tiles(int64_t rows, int64_t tile_rows) const {
  return std::min(rows / tile_rows + experts, rows);
}

Strided Grouping::list_tiles(Call& call, int64_t rows, int64_t tile_rows) {
  Strided& list = lists[tile_rows];
  if (!list.is_absent()) return list;
  if (counts.is_absent()) {
    list = call.workspace(i32, 1 + rows, kTileFields);
    call.launch(FromRowsRecipe{row_experts.type}, {list, tile_rows, row_experts.flat(), experts});
  } else {
    list = call.workspace(i32, 1 + usual_tiles(rows, tile_rows), kTileFields);
    call.launch(FromCountsRecipe{counts.type},
                {list, tile_rows, counts.flat(), rows, room.value_or(0)});
  }
  return list;
}

}  // namespace tilewright::ops
