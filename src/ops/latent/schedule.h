// How the lines of latent attention are shared among teams.
//
// Unsplit, they are dealt out in turn. Split, their steps are laid end to end, each line's after a
// gap for its overhead, and every team takes an equal *quota* of that. Lengths are known only on
// the device, so one launch ahead plans this, and one behind merges the lines that were cut.
#pragma once

#include "ops/latent/operands.h"

namespace tilewright::ops {

inline constexpr int kMostSplitLines = 2048;
inline constexpr int kMostSplitTeams = 256;
/// What starting and ending a line takes, in steps.
inline constexpr int kLineOverhead = 2;

/// What a team does of a line.
struct LatentJob {
  Line line;
  Expr first, end;  ///< Its keys, in whole steps.
  Expr part;        ///< As in a `Destination`.
};

class LatentSchedule {
 public:
  LatentSchedule(KernelBuilder& kernel, const LatentOperands& operands);

  /// Each is a team's.
  Expr first_line(const Expr& team) const;
  Expr next_line(const Expr& line) const { return line + (o_.form.is_split ? 1 : teams); }
  Expr has(const Expr& team, const Expr& line) const;
  LatentJob job(const Expr& team, const Expr& line) const;

  /// Each opens its launch.
  void plan() const;
  void merge_parts() const;

  Expr teams, members;  ///< The latter in a team.

 private:
  Expr lines() const { return o_.lists * o_.bands; }
  Expr quota() const { return plan_(0); }
  Element planned_line(const Expr& team) const { return plan_(1 + team); }
  /// Where a line's gap starts. There is one more than there are lines.
  Element start(const Expr& line) const { return plan_(2 + teams + line); }

  const LatentOperands& o_;
  Tensor plan_;
};

/// The elements that the plan takes.
inline int64_t plan_size(int64_t lines, int64_t teams) { return 3 + teams + lines; }

struct LatentSplitRecipe {
  enum Phase : uint8_t { Plan, Merge };

  LatentForm form;
  Phase phase;

  Kernel build() const;
  bool operator==(const LatentSplitRecipe&) const = default;
};

}  // namespace tilewright::ops
