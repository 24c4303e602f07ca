#include "ops/product/cpu_dots.h"

#include "tilewright/expert.h"

namespace tilewright::ops {
namespace {

constexpr int kColumns = 64;
/// Rows of `b` are read in runs this long, since short ones come slowly from memory.
constexpr int kDepth = 16384;
/// Of a square of woven words.
constexpr int kSide = Woven::kPadding;

/// One step of K, for so many rows of a tile.
struct Dots {
  const Operands& o;
  const Corner& corner;
  Expr start, length;
  int rows;
  Tile a, total;

  void add() const {
    const int unit = o.product.woven ? o.product.woven->stretch() : kScaleGroup;
    const Expr units = ceil_div(length, unit);
    for (auto [i, each, k] : parallel(rows, units, unit)) {
      const Expr value = cast(a.type(), o.a(corner.top + i, start + each * unit + k));
      a(i, each * unit + k) = o.product.is_scaled()
                                  ? value * cast(f32, o.a_scale(corner, i, start / unit + each))
                                  : value;
    }
    o.product.woven ? add_across_columns(units) : add_along_rows(units);
  }

  /// A vector's lanes are neighbours in a row of `b`. Several rows share each load of `a`, and lie
  /// so far apart that each *stream* goes on through memory.
  void add_along_rows(const Expr& groups) const {
    const int streams = rows > 2 ? 2 : 4;
    const int apart = kColumns / streams;
    for (const Expr& first : serial(min(o.n - corner.left, apart))) {
      const Tile scales = shared("scales", f32, {streams, kDepth / kScaleGroup});
      if (o.product.is_scaled()) {
        for (auto [s, group] : parallel(streams, groups))
          scales(s, group) = o.b_scale(corner, first + s * apart, start / kScaleGroup + group);
      }
      const Tile sums = reducer("sums", total.type(), {rows, streams});
      clear(sums);
      for (const Expr& k : parallel(length)) {
        for (int s = 0; s < streams; ++s) {
          const Expr row = corner.expert * o.n + min(corner.left + first + s * apart, o.n - 1);
          const Expr code = cast(total.type(), o.b(row, start + k));
          const Expr b = let("b", o.product.is_scaled() ? code * scales(s, k / kScaleGroup) : code);
          for (int i = 0; i < rows; ++i) sums(i, s) += a(i, k) * b;
        }
      }
      finalize(sums);
      for (auto [i, s] : parallel(rows, streams)) total(i, first + s * apart) += sums(i, s);
    }
  }

  /// A vector's lanes are rows of `b`, whose scales lie side by side. They all take the same bits
  /// of their words.
  void add_across_columns(const Expr& squares) const {
    const Tile words = shared("words", u32, {kSide, kSide});
    for (const Expr& panel : serial(ceil_div(min(o.n - corner.left, kColumns), kSide))) {
      for (const Expr& square : serial(squares)) {
        const Expr from = square * o.product.woven->stretch();
        prefetch(o.words_at(corner, (panel + 1) * kSide, start + from, kSide));
        transpose(o.words_at(corner, panel * kSide, start + from, kSide), words);
        for (const Expr& j : parallel(kSide)) add_column(words, j, panel * kSide + j, from);
      }
    }
  }

  void add_column(const Tile& words, const Expr& lane, const Expr& column, const Expr& from) const {
    const Woven& woven = *o.product.woven;
    const int ways = CpuDotsRecipe::kRows / rows;  // Sums that do not wait for each other.
    const Tile sums = local("sums", total.type(), {rows, ways});
    clear(sums);
    for (const Expr& run : serial(kSide / 4)) {
      const Expr first = from + run * (4 * woven.per_word());
      Woven::Source source;
      for (int k = 0; k < 4 * woven.per_word(); ++k) {
        if (woven.group > 0 && k % woven.group == 0) {
          const Woven::Source stored = o.source(corner, column, start + first + k);
          source.scale = let("scale", stored.scale);
          if (woven.has_zeros()) source.zero = let("zero", stored.zero);
        }
        source.word = words(run * 4 + woven.word_of(k), lane);
        const Expr b = let("b", woven.value(o.product.operand, source, k));
        for (int i = 0; i < rows; ++i) sums(i, k % ways) += a(i, first + k) * b;
      }
    }
    for (int i = 0; i < rows * ways; ++i) total(i / ways, column) += sums(i / ways, i % ways);
  }
};

}  // namespace

Kernel CpuDotsRecipe::build() const {
  KernelBuilder kernel("dots");
  const Operands o(kernel, product);
  const auto multiply = [&](const Corner& corner) {
    const Tile a = shared("a_rows", product.sum(), {kRows, kDepth});
    const Tile total = shared("total", product.sum(), {kRows, kColumns});
    const Expr rows = min(corner.bottom - corner.top, kRows);
    clear(total);
    for (const Expr& step : serial(ceil_div(o.k, kDepth))) {
      const Expr start = step * kDepth;
      for (int count = 1; count <= kRows; count *= 2) {
        for (Taken _ : when(rows > count / 2 && rows <= count))
          Dots{o, corner, start, min(o.k - start, kDepth), count, a, total}.add();
      }
    }
    for (auto [i, j] : parallel(rows, kColumns))
      o.store(o.finish(total(i, j), corner, i, j), corner, i, j);
  };
  for (auto [down, across] : grid({o.blocks_down(kRows), ceil_div(o.n, kColumns)}))
    o.for_own_tiles(down, kRows, across * kColumns, multiply);
  return kernel.finish();
}

}  // namespace tilewright::ops
