// Hopper's kernel for latent attention, and what its roles share.
//
// The work is divided by operation. One warpgroup, the *scorer*, keeps a tile of `q` in registers
// and turns keys into weights. Two more, the *summers*, each sum half of the result's columns, and
// between them gather the rows. Those pass through three slots, which hold in turn a job's queries
// and each step of its keys. A step's weights take the place of the keys' last columns, which are
// no values, and the queries give way to the result of the job before.
#pragma once

#include "ops/latent/kernels.h"
#include "ops/turn.h"

namespace tilewright::ops {

struct StagedBlock {
  static constexpr int kRows = StagedLatentRecipe::kRows;
  static constexpr int kSlots = 3;
  static constexpr int kSummers = 256;
  /// The columns of one swizzled strip of a slot.
  static constexpr int kPanel = 64;
  enum NamedBarrier : uint8_t { kOfScorer = 1, kOfSummers };

  /// The words that tell both roles what a slot holds. For queries, they are the job's steps, none
  /// if there is no job, and the destination of the job before. For keys, they are a bit for each
  /// valid one, and the tile's `lead`.
  enum Note : uint8_t { kSteps, kList, kRow, kPart, kNotes, kValid = kList, kLead = kPart };

  StagedBlock(const LatentOperands& operands, const LatentSchedule& schedule, const Expr& block);

  /// Uniform, and known to be.
  Expr steps(const Expr& slot) const { return shuffle(notes(slot, kSteps), 0); }
  Destination destination(const Expr& slot) const;
  /// A slot's columns arrive in two parts, so that the scores can start on the first.
  int first_columns() const { return o.form.value_dim / 2; }
  /// Codes are widened in their slot, by the warp that copied them, one turn later.
  bool widens() const { return o.form.cache.format.coded > 0; }
  Part weights(const Expr& slot) const {
    return slots.at(slot, all, Slice{o.form.value_dim, o.form.value_dim + kStep});
  }

  const LatentOperands& o;
  const LatentSchedule& schedule;
  Expr team, in_band;
  Tile slots;
  Tile notes;    ///< After the slots' own, the destination of the last job to be gathered.
  Tile factors;  ///< What the sums so far must be multiplied by.
  Ring ring;     ///< The scorer releases a slot to the summers, who empty and fill it.
  Tile has_first_columns;
};

/// The summers' place in the block's jobs, up to three slots ahead of their sums.
class Gatherer {
 public:
  explicit Gatherer(const StagedBlock& block);

  /// Starts the loads for a slot that is free.
  void fill(const Turn& turn) const;
  /// Before that: widens any codes of the turn before, and hands them on.
  void land(const Turn& turn) const;

 private:
  using Rows = std::array<Cache::Row, 2>;  ///< A thread's own.

  Expr own_row(const Expr& which) const { return row_ + 2 * which; }
  /// Best ahead of the copies, which it would queue behind. Widening has no register for that.
  void look_up() const;
  void start_job(const Expr& turn) const;
  void start_step(const Expr& turn) const;
  void copy_columns(const Cache& from, const Rows& rows, const Expr& slot, int first,
                    int end) const;
  void copy_floats(const Cache& from, const Rows& rows, const Expr& turn) const;
  void copy_codes(const Cache& from, const Rows& rows, const Expr& slot) const;
  void widen(const Expr& slot) const;

  const StagedBlock& block_;
  const LatentOperands& o_;
  /// Each row's entry is read by four lanes, and handed to those that copy it.
  Expr looked_up_;
  /// Eight threads copy 128 bytes of a row, and then of the next but one. The rows of a half-warp
  /// lie four apart, where the swizzle puts their codes in other banks.
  Expr row_, run_;
  Element number_;  ///< Of the next line.
  Element key_, end_;
  Element entry_;    ///< That of the key that this lane looks up, in the next step.
  Element landing_;  ///< What the last slot to be filled holds, if it is yet to be handed on.
  std::vector<Element> fields_;
  Line line_;  ///< It reads those.
};

void score_keys(const StagedBlock& block);

}  // namespace tilewright::ops
