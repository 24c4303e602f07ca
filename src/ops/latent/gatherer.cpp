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
/// Each row's entry is read by four lanes, and handed to those that copy it.
Expr looked_up_row() { return first_row() + lane() % kRowsOfWarp; }

/// Four threads share a row of codes. Each has 16 columns of every panel, whose first half takes
/// the codes themselves. The row's scales lie in the second half of the thread's last.
Expr coded_row() { return thread_index() / 4; }
Expr coded_column(int panel) { return panel * Block::kPanel + thread_index() % 4 * kCodeRun; }

Element as(Type type, const Tile& slots, const Expr& slot, const Expr& column, const Expr& more) {
  const Expr columns = slots.shape()[2] * 2 / type.bytes();
  return slots.view(type, {Block::kSlots, Block::kRows, columns})(slot, coded_row(),
                                                                  column * 2 / type.bytes() + more);
}

Element held_scale(const Block& block, const Expr& slot, int group) {
  const RowFormat& format = block.o.form.cache.format;
  return as(format.scale, block.slots, slot,
            coded_column(format.coded / Block::kPanel - 1) + kFloatRun, group);
}

}  // namespace

Gatherer::Gatherer(const StagedBlock& block)
    : block_(block),
      o_(block.o),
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
  entry_ = o_.entry(line_, let("own", key_ + looked_up_row()));
  if (!widens()) return;

  close_copy_group();
  wait_for_copies(1);
  const Expr slot = turn.previous_slot();
  for (Taken _ : when(landing_ == kCodes)) widen(slot);
  for (Taken _ : when(landing_ != kNothing)) {
    arrive(block_.has_first_columns(slot));
    block_.ring.commit(slot);
  }
  landing_ = select(has_keys, int{kCodes}, int{kQueries});
}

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
  for (Taken _ : when(thread_index() == 0)) {
    notes(slot, Block::kSteps) = (end_ - key_) / kStep;
    for (int note = Block::kList; const Expr& word : std::array<Expr, 3>{line_.list, row, part}) {
      notes(slot, note) = notes(Block::kSlots, note);
      notes(Block::kSlots, note++) = word;
    }
  }
  copy_floats(
      o_.q, [&](const Expr& i) { return o_.query(line_.list, row + first_row() + i); }, turn);
}

void Gatherer::start_step(const Expr& turn) const {
  const Expr slot = turn % Block::kSlots;
  const Expr key = let("key", key_);
  assume(key >= 0 && key % kStep == 0);
  for (Taken _ : when(thread_index() == 0)) {
    block_.notes(slot, Block::kSteps) = -1;
    if (!o_.form.is_sparse)
      block_.notes(slot, Block::kLead) = o_.lead(line_, key) + line_.row + block_.in_band;
  }
  o_.with_cache(line_, key, [&](const Cache& cache) {
    const Expr valid = ballot(o_.locate(cache, line_, key + looked_up_row(), entry_).is_valid());
    const Tile bytes = block_.notes.view(u8, {Block::kSlots + 1, 4 * Block::kNotes});
    for (Taken _ : when(lane() == 0)) bytes(slot, 4 * Block::kValid + first_row() / 8) = valid;
    const auto locate = [&](const Expr& i) {
      return o_.locate(cache, line_, key + first_row() + i, shuffle(entry_, i));
    };
    widens() ? copy_codes(cache, locate(lane() / 4), slot) : copy_floats(cache, locate, turn);
  });
  key_ = key + kStep;
}

/// Eight threads copy 128 bytes of a row.
void Gatherer::copy_floats(const Cache& from, const Locate& locate, const Expr& turn) const {
  const Expr slot = turn % Block::kSlots;
  const auto own = [](int which) { return lane() / 8 * 2 + which; };
  const std::array rows{locate(own(0)), locate(own(1))};
  const auto copy_columns = [&](int first, int end, const Element& barrier) {
    for (int which = 0; const Cache::Row& row : rows) {
      for (int left = first; left < end; left += Block::kPanel) {
        const Expr column = left + lane() % 8 * kFloatRun;
        start_thread_copy(from.uncoded(row, column),
                          block_.slots(slot, first_row() + own(which), column), kFloatRun);
      }
      ++which;
    }
    if (!widens()) arrive_after_copies(barrier);
  };
  copy_columns(0, block_.first_columns(), block_.has_first_columns(slot));
  copy_columns(block_.first_columns(), o_.form.dim(), block_.ring.barrier(turn));
}

void Gatherer::copy_codes(const Cache& from, const Cache::Row& row, const Expr& slot) const {
  const RowFormat& format = from.form.format;
  for (int panel = 0; panel < format.coded / Block::kPanel; ++panel) {
    const Expr column = coded_column(panel);
    start_thread_copy(from.code(row, column), as(e4m3, block_.slots, slot, column, 0), kCodeRun);
  }
  if (format.group > 0) {
    start_thread_copy(from.scale(row, 0), held_scale(block_, slot, 0),
                      format.scale_bytes / format.scale.bytes());
  }
  for (int left = format.coded; left < format.dim; left += 4 * kFloatRun) {
    const Expr column = left + lane() % 4 * kFloatRun;
    start_thread_copy(from.uncoded(row, column), block_.slots(slot, coded_row(), column),
                      kFloatRun);
  }
}

void Gatherer::widen(const Expr& slot) const {
  const RowFormat& format = o_.form.cache.format;
  Expr scale;
  for (int panel = 0; panel < format.coded / Block::kPanel; ++panel) {
    const int left = panel * Block::kPanel;
    const Expr column = coded_column(panel);
    if (format.group > 0 && left % format.group == 0)
      scale = let("scale", cast(f32, held_scale(block_, slot, left / format.group)));
    const Tile codes = local("codes", e4m3, {kCodeRun});
    const Tile floats = local("floats", o_.form.type(), {kFloatRun});
    for (const Expr& i : vectorized(kCodeRun)) codes(i) = as(e4m3, block_.slots, slot, column, i);
    for (const int half : {0, kFloatRun}) {
      for (const Expr& i : vectorized(kFloatRun))
        floats(i) = o_.cache.decoded(codes(half + i), scale);
      for (const Expr& i : vectorized(kFloatRun))
        block_.slots(slot, coded_row(), column + half + i) = floats(i);
    }
  }
}

}  // namespace tilewright::ops
