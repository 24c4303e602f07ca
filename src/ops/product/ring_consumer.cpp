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
      chunks_.push_back({first, width, accumulator("total", block.product.sum(), width)});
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
      if (block_.product.woven) {
        add_widened_products(round);
      } else {
        block_.product.is_scaled() ? add_scaled_products(round) : add_products(round);
      }
      if (tiling_.split > 1) {
        add_up_cluster(round);
      } else if (!defers()) {
        for (const Chunk& chunk : chunks_) store(chunk, block_.corner(round));
      }
    }
    if (!defers()) return;
    for (Taken _ : when(!block_.product.is_grouped || block_.rounds > 0)) {
      const Corner last = block_.corner(block_.rounds - 1);
      for (const Chunk& chunk : chunks_) store(chunk, last);
    }
  }

 private:
  /// Whether a tile is stored while the tensor cores work on the next.
  bool defers() const {
    const int packed = tiling_.columns / 4 + (block_.product.is_grouped ? 16 : 0);
    const bool can_pack = block_.product.out.bits == 16 &&
                          block_.registers_needed() + packed <= block_.registers_available();
    return tiling_.is_persistent() && !tiling_.widens && (block_.product.is_scaled() || can_pack);
  }

  void sync_consumers() const { sync_threads(1, tiling_.consumers()); }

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
      const Expr spent = next_.previous_slot();
      start_gemm(chunk, ring_.wait(next_.now()), chunk.total, step == 0);
      next_.advance();
      if (defers()) {
        for (Taken _ : when(step == 0 && round > 0)) store(chunk, previous);
      }
      wait_for_gemms(1);
      for (Taken _ : when(step > 0)) block_.release(spent);
    }
    wait_for_gemms(0);
    block_.release(next_.previous_slot());
    if (packed_) finish(chunk, block_.corner(round), *packed_);
  }

  /// One piece of `b` is widened in registers while the one before it is multiplied. The last slot
  /// is kept until the next tile has started, since the results need it.
  void add_widened_products(const Expr& round) const {
    const int piece = block_.piece();
    const auto registers = [&] {
      return fragment("widened", block_.product.operand, {tiling_.columns, piece});
    };
    const std::array widened{registers(), registers()};
    for (const Expr& step : serial(block_.steps)) {
      const Expr spent = next_.previous_slot();
      const Expr slot = ring_.wait(next_.now());
      next_.advance();
      std::optional<Stretch> stretch;
      for (int start = 0; start < block_.depth(); start += piece) {
        const int half = start / piece % 2;
        if (half == 0) stretch.emplace(block_, slot, start);
        stretch->widen(half, widened[half]);
        gemm(widened[half], block_.a_tiles.at(slot, all, Slice{start, start + piece}),
             chunks_[0].total,
             {.transpose_b = true, .clear = start == 0 && step == 0, .async = true});
        // After the wait, this branch would make ptxas serialise the gemms (C7513).
        for (Taken _ : when(start == piece && (step > 0 || round > 0))) {
          if (block_.stores_from_slot() && block_.has_rounds()) wait_for_store_reads();
          block_.release(spent);
        }
        wait_for_gemms(1);
      }
    }
    wait_for_gemms(0);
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
      block_.release(turn);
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
      if (is_last) block_.release(turn);
      promote(c, part, own, previous.has_value());
    }
  }

  /// Gives the result for a sum.
  auto finisher(const Corner& corner) const {
    return [this, corner, slot = tiling_.widens ? next_.previous_slot() : Expr()](
               const Expr& sum, const Expr& row, const Expr& column) {
      if (!tiling_.widens) return o_.finish(sum, corner, row, column);
      return o_.finish(sum, corner, row, column, block_.a_scales(slot, row),
                       block_.b_scales(slot, column));
    };
  }

  void finish(const Chunk& chunk, const Corner& corner, const Tile& into) const {
    const auto result = finisher(corner);
    for_each(chunk.total, [&](auto i, auto j, auto row, auto column) {
      into(i, j) = result(chunk.total(i, j), row, chunk.first + column);
    });
  }

  void store_from_slot(const Tile& results, const Corner& corner) const {
    const Tile slots = block_.a_tiles.view(
        block_.product.out, {block_.stages(), tiling_.rows, block_.depth() / block_.piece() * 64});
    const Expr slot = next_.previous_slot();
    sync_consumers();  // Another warpgroup may still be multiplying.
    for_each(results, [&](auto i, auto j, auto row, auto column) {
      slots(slot, row, column) = results(i, j);
    });
    fence_proxy();
    sync_consumers();
    for (Taken _ : when(is_whole(corner)))
      start_store(slots.at(slot, all, Slice{0, tiling_.columns}),
                  o_.out.at(corner.top, corner.left));
    for (Taken _ : otherwise()) {
      for (auto [row, column] : parallel(corner.bottom - corner.top, tiling_.columns))
        o_.out(corner.top + row, corner.left + column) = slots(slot, row, column);
    }
  }

  /// TMA leaves out what lies beyond the result, but not another expert's rows.
  Expr is_whole(const Corner& corner) const {
    return !block_.product.is_grouped || corner.bottom - corner.top == tiling_.rows;
  }

  void store(const Chunk& chunk, const Corner& corner) const {
    const bool fits_sums = block_.product.sum().is_float() == block_.product.out.is_float();
    const Tile results = packed_     ? *packed_
                         : fits_sums ? chunk.total
                                     : accumulator("results", block_.product.out, chunk.width);
    if (!packed_) finish(chunk, corner, results);
    if (block_.stores_from_slot()) return store_from_slot(results, corner);
    const auto by_threads = [&] {
      for_each(results, [&](auto i, auto j, auto row, auto column) {
        for (Taken _ : when(row < tiling_.rows))
          o_.store(results(i, j), corner, row, chunk.first + column);
      });
    };
    if (tiling_.is_swapped()) return by_threads();
    // A small result that stayed in L2 would be written back while the next kernel waits to store.
    const TmaOptions options{tiling_.is_persistent() ? TmaOptions::Normal : TmaOptions::First};
    for (Taken _ : when(is_whole(corner)))
      start_store(results, o_.out.at(corner.top, corner.left + chunk.first), options);
    for (Taken _ : otherwise()) by_threads();
  }

  /// Each block is sent everyone's sums of some columns, and adds them in the order of the ranks.
  void add_up_cluster(const Expr& round) const {
    const Corner corner = block_.corner(round);
    const int boxes = block_.inboxes();
    const Expr box = round % boxes;
    const int share = tiling_.share();
    const int rows = block_.a_rows();
    const Type type = block_.product.sum();
    const Tile inbox = tiling_.is_swapped()
                           ? shared("inbox", type, {boxes, tiling_.split, share, rows})
                           : shared("inbox", type, {boxes, tiling_.split, rows, share});
    const auto letter = [&](const Expr& sender, const Expr& row, const Expr& column) {
      return tiling_.is_swapped() ? inbox(box, sender, column, row)
                                  : inbox(box, sender, row, column);
    };
    const Element delivered = barriers("delivered", boxes, 1)(box);
    const Expr own = min(tiling_.columns - block_.rank * share, share);
    for (Taken _ : when(thread_index() == 0))
      arrive_expecting(delivered, own * (rows * tiling_.split * type.bytes()));

    for (const Chunk& chunk : chunks_) {
      const Tile& sums = chunk.total;
      for (auto [i, pair] : parallel(sums.shape()[0], sums.shape()[1] / 2)) {
        const Expr j = 2 * pair;
        const Expr column = chunk.first + (tiling_.is_swapped() ? i : j);
        send_to_block(letter(block_.rank, tiling_.is_swapped() ? j : i, column % share),
                      column / share, pack({sums(i, j), sums(i, j + 1)}), delivered);
      }
    }
    wait(delivered, round / boxes % 2);

    const auto result = finisher(corner);
    for (auto [row, j] : parallel(tiling_.rows, share)) {
      Expr sum = letter(0, row, j);
      for (int sender = 1; sender < tiling_.split; ++sender) sum = sum + letter(sender, row, j);
      const Expr column = block_.rank * share + j;
      for (Taken _ : when(j < own && corner.top + row < corner.bottom))
        o_.store(result(sum, row, column), corner, row, column);
    }
    // Whoever gets this block's next sums then knows that this inbox is free.
    if (block_.has_rounds()) sync_consumers();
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
