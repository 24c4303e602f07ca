#include "ops/latent/staged.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

using Block = StagedBlock;

enum Landing : uint8_t { kNothing, kQueries, kCodes };

constexpr int kRowsOfWarp = Block::kRows * kWarpSize / Block::kSummers;
/// The 16-bit elements, and the codes, that one copy moves.
constexpr int kFloatRun = 8, kCodeRun = 16;

Expr lane() { return thread_index() % kWarpSize; }
Expr first_row() { return thread_index() / kWarpSize * kRowsOfWarp; }

/// A number below `limit` that stays in a register. Computing it anew would be slow, since the
/// tensor cores leave the integer unit few turns. But widening leaves no register to spare.
Expr kept(const Block& block, const std::string& name, const Expr& value, int limit) {
  const Expr own = let(name, block.widens() ? value : shuffle(value, lane()));
  assume(own >= 0 && own < limit);
  return own;
}

/// A warp's copies are slow unless neighbours stay neighbours. So the codes of two panels
/// arrive in the first of them, and a row's scales at the end of its last coded panel.
constexpr int kPair = 2 * Block::kPanel;

Element held(Type type, const Block& block, const Expr& slot, const Expr& row, int column,
             const Expr& more) {
  const Expr columns = block.slots.shape()[2] * 2 / type.bytes();
  return block.slots.view(type, {Block::kSlots, Block::kRows, columns})(
      slot, row, column * 2 / type.bytes() + more);
}

Element held_scale(const Block& block, const Expr& slot, const Expr& row, int group) {
  const RowFormat& format = block.o.form.cache.format;
  return held(format.scale, block, slot, row, format.coded - kFloatRun, group);
}

}  // namespace

Gatherer::Gatherer(const StagedBlock& block)
    : block_(block),
      o_(block.o),
      looked_up_(kept(block, "looked_up", first_row() + lane() % kRowsOfWarp, Block::kRows)),
      row_(
          kept(block, "own_row", first_row() + lane() / 8 % 2 * 4 + lane() / 16, Block::kRows - 2)),
      run_(kept(block, "own_run", lane() % 8, 8)),
      number_(var("line", i32, block.schedule.first_line(block.team))),
      key_(var("key", i32)),
      end_(var("end", i32)),
      entry_(var("entry", i32)),
      landing_(var("landing", i32, kNothing)),
      line_(o_.line(0)) {
  for (Expr* field : line_.fields()) {
    if (field->defined()) *field = fields_.emplace_back(var("of_line", field->type(), *field));
  }
  for (Taken _ : when(thread_index() == 0)) {
    for (const int note : {Block::kList, Block::kRow, Block::kPart})
      block.notes(Block::kSlots, note) = -1;
  }
}

void Gatherer::fill(const Turn& turn) const {
  const Expr now = turn.now();
  const Expr has_keys = let("has_keys", key_ < end_);
  for (Taken _ : when(has_keys)) start_step(now);
  for (Taken _ : otherwise()) start_job(now);
  if (block_.widens()) look_up();
  if (!block_.widens()) return;
  close_copy_group();
  landing_ = select(has_keys, int{kCodes}, int{kQueries});
}

void Gatherer::land(const Turn& turn) const {
  if (!block_.widens()) return;
  wait_for_copies();
  sync_warp();
  const Expr slot = turn.previous_slot();
  for (Taken _ : when(landing_ == kCodes)) widen(slot);
  for (Taken _ : when(landing_ != kNothing)) {
    arrive(block_.has_first_columns(slot));
    block_.ring.commit(slot);
  }
}

void Gatherer::look_up() const { entry_ = o_.entry(line_, let("own", key_ + looked_up_)); }

void Gatherer::start_job(const Expr& turn) const {
  const Expr slot = turn % Block::kSlots;
  const Tile& notes = block_.notes;
  const Element row = var("row", i32, o_.rows);
  const Element part = var("part", i32, -1);
  for (Taken _ : when(block_.schedule.has(block_.team, number_))) {
    LatentJob job = block_.schedule.job(block_.team, let("own", number_));
    for (auto held = fields_.begin(); const Expr* field : job.line.fields()) {
      if (field->defined()) *held++ = *field;
    }
    key_ = job.first, end_ = job.end;
    row = line_.row + block_.in_band, part = job.part;
    number_ = block_.schedule.next_line(number_);
  }
  if (!block_.widens()) look_up();
  for (Taken _ : when(thread_index() == 0)) {
    notes(slot, Block::kSteps) = (end_ - key_) / kStep;
    for (int note = Block::kList; const Expr& word : std::array<Expr, 3>{line_.list, row, part}) {
      notes(slot, note) = notes(Block::kSlots, note);
      notes(Block::kSlots, note++) = word;
    }
  }
  const auto query = [&](int which) { return o_.query(line_.list, row + own_row(which)); };
  copy_floats(o_.q, {query(0), query(1)}, turn);
}

void Gatherer::start_step(const Expr& turn) const {
  const Expr slot = turn % Block::kSlots;
  const Expr key = let("key", key_);
  assume(key >= 0 && key % kStep == 0);
  key_ = key + kStep;
  o_.with_cache(line_, key, [&](const Cache& cache) {
    const Expr valid = ballot(o_.locate(cache, line_, key + looked_up_, entry_).is_valid);
    const auto locate = [&](int which) {
      const Expr i = own_row(which);
      return o_.locate(cache, line_, key + i, shuffle(entry_, i % kWarpSize));
    };
    const Rows rows{locate(0), locate(1)};
    if (!block_.widens()) look_up();
    const Tile bytes = block_.notes.view(u8, {Block::kSlots + 1, 4 * Block::kNotes});
    for (Taken _ : when(lane() == 0)) bytes(slot, 4 * Block::kValid + looked_up_ / 8) = valid;
    if (!o_.form.is_sparse) {
      for (Taken _ : when(thread_index() == 0))
        block_.notes(slot, Block::kLead) = o_.lead(line_, key) + line_.row + block_.in_band;
    }
    block_.widens() ? copy_codes(cache, rows, slot) : copy_floats(cache, rows, turn);
  });
}

void Gatherer::copy_columns(const Cache& from, const Rows& rows, const Expr& slot, int first,
                            int end) const {
  for (int which = 0; const Cache::Row& row : rows) {
    for (int left = first; left < end; left += Block::kPanel) {
      const Expr column = left + run_ * kFloatRun;
      start_thread_copy(from.uncoded(row, column), block_.slots(slot, own_row(which), column),
                        kFloatRun, row.is_valid);
    }
    ++which;
  }
}

void Gatherer::copy_floats(const Cache& from, const Rows& rows, const Expr& turn) const {
  const Expr slot = turn % Block::kSlots;
  copy_columns(from, rows, slot, 0, block_.first_columns());
  if (!block_.widens()) arrive_after_copies(block_.has_first_columns(slot));
  copy_columns(from, rows, slot, block_.first_columns(), o_.form.dim());
  if (!block_.widens()) arrive_after_copies(block_.ring.barrier(turn));
}

void Gatherer::copy_codes(const Cache& from, const Rows& rows, const Expr& slot) const {
  const RowFormat& format = from.form.format;
  const Expr run = run_ * kCodeRun;
  for (int which = 0; const Cache::Row& row : rows) {
    const Expr place = own_row(which++);
    for (int left = 0; left < format.coded; left += kPair) {
      for (Taken _ : when(left + run < format.coded)) {
        start_thread_copy(from.code(row, left + run), held(e4m3, block_, slot, place, left, run),
                          kCodeRun, row.is_valid);
      }
    }
    if (format.group == 0) continue;
    for (Taken _ : when(run_ == 0)) {
      start_thread_copy(from.scale(row, 0), held_scale(block_, slot, place, 0),
                        format.scale_bytes / format.scale.bytes(), row.is_valid);
    }
  }
  copy_columns(from, rows, slot, format.coded, format.dim);
}

void Gatherer::widen(const Expr& slot) const {
  const RowFormat& format = o_.form.cache.format;
  const Expr run = run_ * kFloatRun;
  for (const Expr& which : serial(2)) {
    const Expr row = own_row(which);
    for (int left = 0; left < format.coded; left += kPair) {
      const int panels = std::min(kPair, format.coded - left) / Block::kPanel;
      const Tile codes = local("codes", e4m3, {panels, kFloatRun});
      std::array<Expr, 2> scales;
      for (int panel = 0; panel < panels; ++panel) {
        const int first = panel * Block::kPanel;
        for (const Expr& i : vectorized(kFloatRun))
          codes(panel, i) = held(e4m3, block_, slot, row, left, first + run + i);
        if (format.group > 0)
          scales.at(panel) =
              let("scale", held_scale(block_, slot, row, (left + first) / format.group));
      }
      sync_warp();
      for (int panel = 0; panel < panels; ++panel) {
        const Tile floats = local("floats", o_.form.type(), {kFloatRun});
        for (const Expr& i : vectorized(kFloatRun))
          floats(i) = o_.cache.decoded(codes(panel, i), scales.at(panel));
        for (const Expr& i : vectorized(kFloatRun))
          block_.slots(slot, row, left + panel * Block::kPanel + run + i) = floats(i);
      }
    }
  }
}

}  // namespace tilewright::ops
