#include "ops/parameters.h"
#include "ops/selection/indexer.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

Tensor declare_slabs(KernelBuilder& kernel, const std::string& name, Type type, int columns) {
  const Expr slabs = kernel.dynamic(name + "_slabs");
  const Expr rows = kernel.dynamic(name + "_rows");
  const Expr by_slab = kernel.dynamic(name + "_by_slab", i64);
  return kernel.input(name, type, {slabs, rows, columns},
                      {by_slab, kernel.dynamic(name + "_by_row", i64), 1});
}

}  // namespace

PageTable::PageTable(KernelBuilder& kernel, int page, Type number, Expr keys)
    : page_(page),
      keys_(std::move(keys)),
      numbers_(kernel.input("page_table", number, {kernel.dynamic("numbers", i64)})) {}

Expr PageTable::slab(const Expr& sequence, const Expr& key) const {
  if (page_ == 0) return sequence;
  const Expr number = numbers_(cast(i64, sequence) * (keys_ / page_) + key / page_);
  return cast(i32, clamp(number, -1, kLongestSide));
}

IndexOperands::IndexOperands(KernelBuilder& kernel, const IndexForm& form)
    : form(form),
      sequences(kernel.scalar("sequences", i32)),
      length(kernel.scalar("length", i32)),
      keys(kernel.scalar("keys", i32)),
      queries(kernel.dynamic("queries")),
      q(kernel.input("q", form.q, {queries, form.heads, form.dim})),
      q_scales(kernel.input("q_scales", f32, {queries, form.heads})),
      weights(kernel.input("weights", form.weight, {queries, form.heads})),
      k(declare_slabs(kernel, "k", form.k, form.dim)),
      k_scales(declare_rows(kernel, "k_scales", f32, k.shape()[0], k.shape()[1])),
      bounds(kernel, form.bounds, queries),
      pages(kernel, form.page, form.page_number, keys),
      scores(kernel.input("scores", f32, {kernel.dynamic("pairs", i64)})) {}

void IndexOperands::write(const Expr& sequence, const Expr& row, const Expr& key,
                          const Expr& score) const {
  for (Taken _ : when(row < length && key < keys)) {
    const Expr at = cast(i64, sequence * length + row) * keys + key;
    assume(at >= 0 && at < scores.shape()[0]);
    scores(at) = score;
  }
}

Expr IndexOperands::weight(const Expr& query, const Expr& head) const {
  const Expr own = cast(f32, weights(query, head));
  return form.scales_queries ? own * q_scales(query, head) : own;
}

Kernel PlainIndexRecipe::build() const {
  KernelBuilder kernel("index_scores");
  const IndexOperands o(kernel, form);
  const auto dim = static_cast<int>(round_up(form.dim, 16));
  const int at_once = rows_are_heads ? rows : 1;
  const Expr across = ceil_div(o.keys, keys);
  const Expr down = ceil_div(o.length, queries());

  launch_dependent(o.sequences * down * across, 128, [&](const Expr& block) {
    const Expr line = let("line", trunc_div(block, across));
    const Expr sequence = computed_once("sequence", trunc_div(line, down));
    const Expr top = computed_once("top", trunc_mod(line, down) * queries());
    const Expr left = computed_once("tile", trunc_mod(block, across)) * keys;
    assume(sequence >= 0 && top >= 0 && left >= 0);
    const Expr first_query = let("first_query", sequence * o.length + top);
    const Tile starts = shared("starts", i32, {queries()});
    const Tile ends = shared("ends", i32, {queries()});
    const Tile meets = fragment("meets", i32, {queries()});
    const Tile any_meets = fragment("any_meets", i32, {1});
    const Tile total = fragment("total", f32, {rows, keys});

    for (const Expr& i : parallel(queries())) {
      const Expr start = let("start", o.start(first_query + i) - left);
      const Expr end = let("end", o.end(first_query + i) - left);
      starts(i) = start, ends(i) = end;
      meets(i) = top + i < o.length && max(start, 0) < min(end, keys);
    }
    reduce_max(meets, any_meets);
    clear(total);
    for (Taken _ : when(any_meets(0) != 0)) {
      const Tile q = shared("q_tile", bf16, {rows, dim});
      const Tile k = shared("k_tile", bf16, {keys, dim});
      const Tile dots = fragment("dots", f32, {rows, keys});
      const Tile weights = fragment("weights", f32, {rows});
      for (auto [j, d] : parallel(keys, dim))
        k(j, d) = o.k(o.pages.slab(sequence, left + j), o.pages.row(left + j), d);
      for (const Expr& first_head : serial(0, form.heads, at_once)) {
        const auto query = [&](const Expr& i) { return first_query + i / at_once; };
        for (auto [i, d] : parallel(rows, dim))
          q(i, d) = o.q(query(i), first_head + i % at_once, d);
        for (const Expr& i : parallel(rows))
          weights(i) = o.weight(query(i), first_head + i % at_once);
        gemm(q, k, dots, {.transpose_b = true, .clear = true});
        for (auto [i, j] : parallel(rows, keys)) total(i, j) += weights(i) * twice_relu(dots(i, j));
      }
    }

    const auto write = [&](const Expr& i, const Expr& j, const Expr& sum) {
      const Expr scale = form.scales_keys
                             ? o.k_scales(o.pages.slab(sequence, left + j), o.pages.row(left + j))
                             : Expr(1.0);
      o.write(sequence, top + i, left + j,
              select(j >= starts(i) && j < ends(i), sum * 0.5 * scale, -infinity(f32)));
    };
    if (rows_are_heads) {
      const Tile sums = fragment("sums", f32, {keys});
      reduce_sum(total, sums, {.axis = 0});
      for (const Expr& j : parallel(keys)) write(0, j, sums(j));
    } else {
      for (auto [i, j] : parallel(rows, keys)) write(i, j, total(i, j));
    }
  });
  return kernel.finish();
}

Kernel WidenRecipe::build() const {
  constexpr int kRows = 32;
  KernelBuilder kernel("widen_fp4");
  const Expr sequences = kernel.dynamic("sequences");
  const Expr length = kernel.dynamic("length");
  const Tensor codes = declare_slabs(kernel, "codes", u8, dim / 2);
  const Tensor scales =
      declare_slabs(kernel, "scales", e8m0, static_cast<int>(pieces(dim, kGroup)));
  const PageTable pages(kernel, page, page_number, length);
  const Tensor result = kernel.input("result", bf16, {sequences, length, dim});
  const Expr tiles = ceil_div(length, kRows);

  launch_dependent(sequences * tiles, 256, [&](const Expr& block) {
    const Expr sequence = let("sequence", block / tiles);
    const Expr top = let("top", block % tiles * kRows);
    for (auto [i, d] : parallel(kRows, dim / 2)) {
      const Expr slab = let("slab", pages.slab(sequence, top + i));
      const Expr row = let("row", pages.row(top + i));
      const Expr pair = let("pair", reinterpret(e2m1.with_lanes(2), codes(slab, row, d)));
      const Expr scale = let("scale", cast(f32, scales(slab, row, 2 * d / kGroup)));
      for (int half = 0; half < 2; ++half)
        result(sequence, top + i, 2 * d + half) = cast(f32, lane_of(pair, half)) * scale;
    }
  });
  return kernel.finish();
}

}  // namespace tilewright::ops
