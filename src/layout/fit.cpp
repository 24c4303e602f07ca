// Finding the digits of a layout that a program gives as two functions, by walking along each axis
// and watching where the thread and the slot stop moving evenly.
#include <algorithm>

#include "expr/tabulate.h"
#include "layout/layout.h"

namespace tilewright {
namespace {

struct Step {
  Digit digit;
  int64_t span;     ///< How far one step of it moves in the tables.
  int64_t threads;  ///< And by how many threads,
  int64_t slots;    ///< and slots.
  bool is_top;      ///< No digit of its axis is above it, so it may be padded.
};

/// `span` is the distance in the tables between neighbours along the axis.
void cut_axis(int axis, int64_t extent, int64_t span, const Table& thread, const Table& slot,
              std::vector<Step>& steps) {
  for (int64_t stride = 1; stride < extent;) {
    const auto moved = [&](const Table& table, int64_t n) {
      return table[n * stride * span] - table[0];
    };
    const auto is_even = [&](const Table& table, int64_t n) {
      return moved(table, n) == n * moved(table, 1);
    };
    int64_t run = 2;
    while (run * stride < extent && is_even(thread, run) &&
           (moved(thread, 1) != 0 || is_even(slot, run))) {
      ++run;
    }
    steps.push_back({{run, axis, axis == Digit::kReplica ? 0 : stride},
                     stride * span,
                     moved(thread, 1),
                     moved(slot, 1),
                     run * stride >= extent});
    stride *= run;
  }
}

/// The tables are in row-major order over `shape`, and then over the replicas.
std::optional<Layout> fit(const std::vector<int64_t>& shape, int64_t replicas, const Table& thread,
                          const Table& slot) {
  std::vector<Step> steps;
  cut_axis(Digit::kReplica, replicas, 1, thread, slot, steps);
  int64_t span = replicas;
  for (int axis = static_cast<int>(shape.size()); axis-- > 0; span *= shape[axis]) {
    cut_axis(axis, shape[axis], span, thread, slot, steps);
  }

  for (int64_t position = 0; position < std::ssize(thread); ++position) {
    int64_t expected = thread[0];
    int64_t rest = position;
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      expected += rest / step->span * step->threads;
      rest %= step->span;
    }
    if (expected != thread[position]) return std::nullopt;
  }

  std::ranges::stable_sort(steps, {}, [](const Step& s) { return std::pair(s.threads, s.slots); });
  Layout layout{shape, {}, {}};
  bool may_pad = false;
  for (const Step& step : steps) {
    const bool is_replica = step.digit.axis == Digit::kReplica;
    if (step.threads == 0) {
      if (!is_replica) layout.registers.push_back(step.digit);
      continue;
    }
    if (may_pad && step.threads > layout.thread_count()) {
      const int64_t below = layout.thread_count() / layout.threads.back().extent;
      layout.threads.back().extent = step.threads / below;
    }
    if (step.threads != layout.thread_count()) return std::nullopt;
    layout.threads.push_back(step.digit);
    may_pad = step.is_top && !is_replica;
  }
  return layout.tidied();
}

}  // namespace

ThreadMap fit_layout(const std::vector<int64_t>& shape, int64_t replicas,
                     const std::vector<Expr>& index, const Expr& replica, const Expr& thread,
                     const Expr& slot) {
  std::vector<Axis> grid;
  for (size_t i = 0; i < shape.size(); ++i) grid.push_back({index[i], shape[i]});
  grid.push_back({replica, replicas});
  const std::optional<Table> threads = tabulate(thread, grid);
  const std::optional<Table> slots =
      tabulate(slot.defined() ? slot : flatten(index, to_exprs(shape)), grid);
  if (!threads || !slots) return {};
  std::optional<Layout> layout = fit(shape, replicas, *threads, *slots);
  if (!layout) layout = fit({std::ssize(*threads) / replicas}, replicas, *threads, *slots);
  return {std::move(layout), threads->front()};
}

}  // namespace tilewright
