#include "ops/product/ring.h"

namespace tilewright::ops {
namespace {

/// Some of a tile's columns, and their sums.
struct Chunk {
  int first, width;
  Tile total;
};

/// One step's scales, in registers.
struct Factors {
  Tile of_rows;
  std::vector<Tile> of_columns;  ///< For each chunk.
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
    if (block.product.is_scaled() && tiling_.is_persistent() && chunks_.size() == 1 &&
        block.scale_span() > 1)
      coming_ = factors();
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

  Factors factors() const {
    Factors held{fragment("of_rows", f32, {block_.a_rows()}), {}};
    for (const Chunk& chunk : chunks_)
      held.of_columns.push_back(fragment("of_columns", f32, {chunk.width / block_.scale_span()}));
    return held;
  }

  void read_factors(const Expr& slot, const Factors& into) const {
    copy(block_.a_scales.at(slot, all), into.of_rows);
    for (size_t c = 0; c < chunks_.size(); ++c)
      copy(block_.b_scales.at(slot, chunks_[c].first / block_.scale_span()), into.of_columns[c]);
  }

  void look_ahead(const Expr& turn) const {
    const Expr slot = ring_.wait(turn);
    if (coming_) read_factors(slot, *coming_);
  }

  void add_scaled_products(const Expr& round) const {
    for (Taken _ : when(tiling_.is_persistent() && round == 0)) look_ahead(0);
    if (defers()) {
      add_group(round, 0, block_.corner(round - 1));
    } else {
      for (const Chunk& chunk : chunks_) clear(chunk.total);
    }
    if (block_.pairs_steps()) {
      for ([[maybe_unused]] const Expr& pair : serial(block_.steps / 2)) add_groups(2);
      for (Taken _ : when(block_.steps % 2 == 1)) add_groups(1);
      return;
    }
    for (const Expr& step : serial(defers() ? 1 : 0, block_.steps, 1)) add_group(round, step, {});
  }

  /// A small tile's gemm takes less time than the waits around it, so several are started at once.
  void add_groups(int count) const {
    std::vector<std::tuple<Expr, Tile, Factors>> started;
    for (int i = 0; i < count; ++i) {
      const auto& [turn, part, own] =
          started.emplace_back(next_.now(), accumulator("part", f32, tiling_.columns), factors());
      const Expr slot = ring_.wait(turn);
      read_factors(slot, own);
      start_gemm(chunks_[0], slot, part, true);
      next_.advance();
    }
    for (const auto& [turn, part, own] : started) {
      wait_for_gemms(--count);
      ring_.release(turn);
      promote(0, part, own, false);
    }
  }

  void promote(size_t c, const Tile& part, const Factors& by, bool replaces) const {
    const Tile& total = chunks_[c].total;
    for_each(total, [&](auto i, auto j, auto row, auto column) {
      const Expr term =
          by.of_rows(row) * by.of_columns[c](column / block_.scale_span()) * part(i, j);
      total(i, j) = replaces ? term : total(i, j) + term;
    });
  }

  /// A group's products are summed apart, and then scaled into the totals. With a `previous` tile,
  /// they replace that one's, which are stored meanwhile. A persistent block awaits each turn while
  /// the one before is multiplied.
  void add_group(const Expr& round, const Expr& step, const std::optional<Corner>& previous) const {
    const Expr turn = next_.now();
    const Expr slot = tiling_.is_persistent() ? turn % block_.stages() : ring_.wait(turn);
    const Factors own = factors();
    if (coming_) {
      copy(coming_->of_rows, own.of_rows);
      copy(coming_->of_columns[0], own.of_columns[0]);
    }
    const Tile part = accumulator("part", f32, chunks_[0].width);
    for (size_t c = 0; c < chunks_.size(); ++c) {
      const Chunk& chunk = chunks_[c];
      const bool is_last = c + 1 == chunks_.size();
      start_gemm(chunk, slot, part, true);
      if (previous) {
        for (Taken _ : when(round > 0)) store(chunk, *previous);
      }
      if (c == 0 && !coming_) read_factors(slot, own);
      if (is_last) next_.advance();
      const Expr goes_on = step + 1 < block_.steps || round + 1 < block_.rounds;
      for (Taken _ : when(is_last && tiling_.is_persistent() && goes_on)) look_ahead(next_.now());
      wait_for_gemms(0);
      if (is_last) ring_.release(turn);
      promote(c, part, own, previous.has_value());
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
    // A small result that stayed in L2 would be written back while the next kernel waits to store.
    const TmaOptions options{tiling_.is_persistent() ? TmaOptions::Normal : TmaOptions::First};
    if (!tiling_.is_swapped())
      return start_store(results, o_.out.at(corner.top, corner.left + chunk.first), options);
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
  /// Read a step early, or ptxas puts the wait for them among the instructions of the gemm.
  std::optional<Factors> coming_;
};

}  // namespace

void consume(const RingBlock& block) { Consumer(block).run(); }

}  // namespace tilewright::ops
