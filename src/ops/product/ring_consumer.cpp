#include "ops/product/ring.h"

namespace tilewright::ops {
namespace {

/// Some of a tile's columns, and their sums.
struct Chunk {
  int first, width;
  Tile total;
};

class Consumer {
 public:
  explicit Consumer(const RingBlock& block)
      : block_(block),
        o_(block.o),
        tiling_(block.tiling),
        ring_(block.ring),
        next_(block.stages()) {
    int first = 0;
    for (const int width : block.chunks()) {
      chunks_.push_back({first, width, accumulator("total", f32, width)});
      first += width;
    }
    // Scaled sums wait for their store where they are. Others make room for the next tile's.
    if (defers() && !block.product.is_scaled())
      packed_ = accumulator("packed", block.product.out, tiling_.columns);
  }

  void run() const {
    for (const Expr& round : serial(block_.rounds)) {
      block_.product.is_scaled() ? add_scaled_products(round) : add_products(round);
      if (tiling_.split > 1) {
        add_up_cluster(block_.corner(round));
      } else if (!defers()) {
        for (const Chunk& chunk : chunks_) store(chunk, block_.corner(round));
      }
    }
    if (!defers()) return;
    const Corner last = block_.corner(block_.rounds - 1);
    for (const Chunk& chunk : chunks_) store(chunk, last);
  }

 private:
  /// Whether a tile is stored while the tensor cores work on the next.
  bool defers() const {
    return tiling_.is_persistent() && (block_.product.is_scaled() || block_.product.out.bits == 16);
  }

  /// Whether the next turn is awaited while this one's gemm runs.
  bool looks_ahead() const { return tiling_.is_persistent(); }

  // An accumulator is the transpose of its chunk if the operands are swapped.

  Tile accumulator(const std::string& name, Type type, int width) const {
    return tiling_.is_swapped() ? fragment(name, type, {width, block_.a_rows()})
                                : fragment(name, type, {block_.a_rows(), width});
  }

  /// Gives the action an accumulator's indices, and the row and the column that they stand for.
  template <class Action>
  void for_each(const Tile& sums, Action action) const {
    for (auto [i, j] : parallel(sums.shape()[0], sums.shape()[1]))
      tiling_.is_swapped() ? action(i, j, j, i) : action(i, j, i, j);
  }

  void start_gemm(const Chunk& chunk, const Expr& slot, const Tile& sums, const Expr& clear) const {
    const bool transposed = block_.product.transpose_b;
    const Slice columns{chunk.first, chunk.first + chunk.width};
    const Part a = block_.a_tiles.at(slot, all, all);
    const Part b =
        transposed ? block_.b_tiles.at(slot, columns, all) : block_.b_tiles.at(slot, all, columns);
    if (tiling_.is_swapped()) {
      gemm(b, a, sums,
           {.transpose_a = !transposed, .transpose_b = true, .clear = clear, .async = true});
    } else {
      gemm(a, b, sums, {.transpose_b = transposed, .clear = clear, .async = true});
    }
  }

  /// One step's gemm is always in flight while the next is started.
  void add_products(const Expr& round) const {
    const Chunk& chunk = chunks_[0];
    const Corner previous = block_.corner(round - 1);
    for (const Expr& step : serial(block_.steps)) {
      const Expr turn = next_.now();
      start_gemm(chunk, ring_.wait(turn), chunk.total, step == 0);
      next_.advance();
      if (defers()) {
        for (Taken _ : when(step == 0 && round > 0)) store(chunk, previous);
      }
      wait_for_gemms(1);
      for (Taken _ : when(step > 0)) ring_.release(turn - 1);
    }
    wait_for_gemms(0);
    ring_.release(next_.now() - 1);
    if (packed_) finish(chunk, block_.corner(round), *packed_);
  }

  void add_scaled_products(const Expr& round) const {
    for (Taken _ : when(looks_ahead() && round == 0)) ring_.wait(0);
    if (defers()) {
      add_group(round, 0, block_.corner(round - 1));
    } else {
      for (const Chunk& chunk : chunks_) clear(chunk.total);
    }
    for (const Expr& step : serial(defers() ? 1 : 0, block_.steps, 1)) add_group(round, step, {});
  }

  /// A group's products are summed apart, and then scaled into the totals. With a `previous` tile,
  /// they replace that one's, which are stored meanwhile.
  void add_group(const Expr& round, const Expr& step, const std::optional<Corner>& previous) const {
    const int span = block_.scale_span();
    const Expr turn = next_.now();
    const Expr slot = looks_ahead() ? turn % block_.stages() : ring_.wait(turn);
    const Tile of_rows = fragment("of_rows", f32, {block_.a_rows()});
    const Tile part = accumulator("part", f32, chunks_[0].width);
    for (const Chunk& chunk : chunks_) {
      const bool is_last = &chunk == &chunks_.back();
      const Tile of_columns = fragment("of_columns", f32, {chunk.width / span});
      start_gemm(chunk, slot, part, true);
      if (previous) {
        for (Taken _ : when(round > 0)) store(chunk, *previous);
      }
      if (chunk.first == 0) copy(block_.a_scales.at(slot, all), of_rows);
      copy(block_.b_scales.at(slot, chunk.first / span), of_columns);
      if (is_last) next_.advance();
      const Expr goes_on = step + 1 < block_.steps || round + 1 < block_.rounds;
      for (Taken _ : when(is_last && looks_ahead() && goes_on)) ring_.wait(next_.now());
      wait_for_gemms(0);
      if (is_last) ring_.release(turn);
      for_each(chunk.total, [&](auto i, auto j, auto row, auto column) {
        const Expr term = of_rows(row) * of_columns(column / span) * part(i, j);
        chunk.total(i, j) = previous ? term : chunk.total(i, j) + term;
      });
    }
  }

  void finish(const Chunk& chunk, const Corner& corner, const Tile& into) const {
    for_each(chunk.total, [&](auto i, auto j, auto row, auto column) {
      into(i, j) =
          o_.finish(chunk.total(i, j), corner.top + row, corner.left + chunk.first + column);
    });
  }

  void store(const Chunk& chunk, const Corner& corner) const {
    if (!packed_) finish(chunk, corner, chunk.total);
    const Tile& results = packed_.value_or(chunk.total);
    if (!tiling_.is_swapped())
      return start_store(results, o_.out.at(corner.top, corner.left + chunk.first));
    for_each(results, [&](auto i, auto j, auto row, auto column) {
      for (Taken _ : when(row < tiling_.rows))
        o_.out(corner.top + row, corner.left + column) = results(i, j);
    });
  }

  /// Each block is sent everyone's sums of some columns, and adds them in the order of the ranks.
  void add_up_cluster(const Corner& corner) const {
    const int share = tiling_.share();
    const int rows = block_.a_rows();
    const Tile inbox = tiling_.is_swapped() ? shared("inbox", f32, {tiling_.split, share, rows})
                                            : shared("inbox", f32, {tiling_.split, rows, share});
    const auto letter = [&](const Expr& sender, const Expr& row, const Expr& column) {
      return tiling_.is_swapped() ? inbox(sender, column, row) : inbox(sender, row, column);
    };
    const Tile delivered = barriers("delivered", 1, 1);
    const Expr own = min(tiling_.columns - block_.rank * share, share);
    for (Taken _ : when(thread_index() == 0))
      arrive_expecting(delivered(0), own * (rows * tiling_.split * f32.bytes()));

    for (const Chunk& chunk : chunks_) {
      const Tile& sums = chunk.total;
      for (auto [i, pair] : parallel(sums.shape()[0], sums.shape()[1] / 2)) {
        const Expr j = 2 * pair;
        const Expr column = chunk.first + (tiling_.is_swapped() ? i : j);
        send_to_block(letter(block_.rank, tiling_.is_swapped() ? j : i, column % share),
                      column / share, pack({sums(i, j), sums(i, j + 1)}), delivered(0));
      }
    }
    wait(delivered(0), 0);

    for (auto [row, j] : parallel(tiling_.rows, share)) {
      Expr sum = letter(0, row, j);
      for (int sender = 1; sender < tiling_.split; ++sender) sum = sum + letter(sender, row, j);
      const Expr column = corner.left + block_.rank * share + j;
      for (Taken _ : when(j < own && corner.top + row < o_.m))
        o_.out(corner.top + row, column) = o_.finish(sum, corner.top + row, column);
    }
  }

  const RingBlock& block_;
  const Operands& o_;
  const Tiling& tiling_;
  const Ring& ring_;
  Turn next_;
  std::vector<Chunk> chunks_;
  std::optional<Tile> packed_;
};

}  // namespace

void consume(const RingBlock& block) { Consumer(block).run(); }

}  // namespace tilewright::ops
