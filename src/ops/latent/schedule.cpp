#include "ops/latent/schedule.h"

#include "ops/attention/merging.h"

namespace tilewright::ops {
namespace {

/// A team has at most one cut line that it starts, and one that it continues.
Expr part_of(const Expr& team, const Expr& starts_line) {
  return 2 * team + cast(i32, starts_line);
}

}  // namespace

LatentSchedule::LatentSchedule(KernelBuilder& kernel, const LatentOperands& operands)
    : teams(kernel.scalar("teams", i32)),
      members(kernel.scalar("members", i32)),
      o_(operands),
      plan_(kernel.input("plan", i32, {kernel.dynamic("plan_size")})) {}

Expr LatentSchedule::first_line(const Expr& team) const {
  return o_.form.is_split ? Expr(planned_line(team)) : team;
}

Expr LatentSchedule::has(const Expr& team, const Expr& line) const {
  if (!o_.form.is_split) return line < lines();
  return (line < lines()) & (start(line) + kLineOverhead < (team + 1) * quota());
}

LatentJob LatentSchedule::job(const Expr& team, const Expr& line) const {
  const Line whole = o_.line(line);
  const Expr steps = let("steps", whole.steps());
  if (!o_.form.is_split) return {whole, 0, steps * kStep, -1};
  const Expr from = let("from", team * quota() - start(line) - kLineOverhead);
  const Expr to = let("to", from + quota());
  return {whole, max(from, 0) * kStep, min(to, steps) * kStep,
          let("part", select(from <= 0 && to >= steps, -1, part_of(team, from <= 0)))};
}

void LatentSchedule::plan() const {
  launch_dependent(1, 512, [&](const Expr& /*block*/) {
    const Tile ends = shared("ends", i32, {kMostSplitLines});
    for (const Expr& line : parallel(kMostSplitLines)) {
      ends(line) = 0;
      for (Taken _ : when(line < lines())) ends(line) = kLineOverhead + o_.line(line).steps();
    }
    cumsum(ends, ends);
    for (const Expr& line : parallel(lines() + 1))
      start(line) = select(line > 0, ends(line - 1), 0);

    // More than a gap, so that a team has some steps of its first line.
    const Expr each =
        let("quota", max(ceil_div(ends(kMostSplitLines - 1), teams), kLineOverhead + 1));
    for (const Expr& team : parallel(teams + 1)) {
      for (Taken _ : when(team == 0)) plan_(0) = each;
      Expr ended = 0;
      for (int stride = kMostSplitLines / 2; stride > 0; stride /= 2)
        ended = let("ended", ended + select(ends(ended + stride - 1) <= team * each, stride, 0));
      planned_line(team) = select(ends(ended) <= team * each, lines(), ended);
    }
  });
}

/// A block for each team and row takes the line that the team starts and does not end.
void LatentSchedule::merge_parts() const {
  const Expr& part_rows = o_.parts.shape()[1];
  launch_dependent(teams * part_rows, 128, [&](const Expr& block) {
    const Expr team = let("team", trunc_div(block, part_rows));
    const Expr i = let("i", block - team * part_rows);
    const Expr line = let("line", planned_line(team + 1));
    const Expr first = let("first", start(line) + kLineOverhead - team * quota());
    const Expr list = let("list", trunc_div(line, o_.bands));
    const Expr row = let("row", (line - list * o_.bands) * o_.band_rows + i);
    for (Taken _ : when(line < lines() && first >= 0 && first < quota() && row < o_.rows)) {
      const Expr count = let("count", trunc_div(start(line + 1) - 1, quota()) - team + 1);
      const auto read = [&](const Tensor& from, const Expr& s, const Expr& column) {
        return select(s < count, from(part_of(team + s, s == 0), i, column), 0.0);
      };
      merge(
          {count, kMostSplitTeams, o_.form.value_dim,
           [&](const Expr& s) { return read(o_.part_sums, s, 0); },
           [&](const Expr& s) { return read(o_.part_sums, s, 1); },
           [&](const Expr& s, const Expr& d) { return read(o_.parts, s, d); }},
          o_.sink(list, row), [&](const Expr& d) { return o_.out(list, row, d); },
          o_.lse(list, row));
    }
  });
}

Kernel LatentSplitRecipe::build() const {
  KernelBuilder kernel(phase == Plan ? "plan_lines" : "merge_lines", {.fast_math = true});
  const LatentOperands operands(kernel, form);
  const LatentSchedule schedule(kernel, operands);
  phase == Plan ? schedule.plan() : schedule.merge_parts();
  return kernel.finish();
}

}  // namespace tilewright::ops
