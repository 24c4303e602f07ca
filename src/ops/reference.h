// What an operator should give, one element at a time, in `double`.
//
// A reference computes only what it is asked for, so a few outputs of any size are cheap to check.
// It is safe to make for any arguments, but may be asked only about those that its operator takes.
#pragma once

#include <cmath>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <vector>

#include "tilewright/type.h"

namespace tilewright::ops {

/// A tensor as a function of row and column. Leading dimensions count as rows.
template <class Element>
struct Tabulated {
  Type type;
  std::vector<int64_t> shape;  ///< Not empty. It counts four-bit elements singly.
  std::function<Element(int64_t row, int64_t column)> at;

  int64_t rows() const {
    return std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies());
  }
  int64_t columns() const { return shape.back(); }
  Element flat(int64_t place) const { return at(place / columns(), place % columns()); }
  double elements() const { return static_cast<double>(rows()) * static_cast<double>(columns()); }
  double bytes() const { return elements() * type.bits / 8; }
  std::vector<int64_t> with_columns(int64_t columns) const {
    std::vector<int64_t> other = shape;
    other.back() = columns;
    return other;
  }
};

/// A right result is what some number within `slack` of `value` rounds to.
struct Expected {
  double value;
  double slack = 0;
};

/// For an element that an operator leaves as it was.
inline constexpr Expected kAnything{0, HUGE_VAL};

using Entries = std::function<double(int64_t row, int64_t column)>;
using Matrix = Tabulated<double>;
using MaybeMatrix = std::optional<Matrix>;
using Outcome = Tabulated<Expected>;

struct Reference {
  /// Each result, and then each tensor that is updated in place.
  std::vector<Outcome> outcomes;
  double flops = 0;                     ///< Two for each product that a matrix unit would add up.
  Type multiplied = f32;                ///< What those are products of.
  double workspace_bytes = 0;           ///< About the most that a call asks for.
  double unread_bytes = 0;              ///< About how much of the inputs it has no use for.
  bool leaves_gaps = false;             ///< Whether an element may be unwritten.
  std::vector<size_t> may_be_infinite;  ///< Outcomes.
  /// If there is one, an outcome's rows take so long that only these should be asked about.
  std::function<std::vector<int64_t>(size_t outcome)> affordable_rows;
};

/// An outcome that has no slack, as the input of another reference.
inline Matrix exactly(const Outcome& outcome) {
  return {outcome.type, outcome.shape,
          [at = outcome.at](int64_t row, int64_t column) { return at(row, column).value; }};
}

inline Outcome without_slack(const Matrix& x) {
  return {x.type, x.shape,
          [at = x.at](int64_t row, int64_t column) { return Expected{at(row, column)}; }};
}

/// Calls `work`, which must not throw, for each index below `count`.
void on_all_cores(int64_t count, const std::function<void(int64_t)>& work);

/// A function that calls `compute` once for each index. Its copies share what they know.
template <class Compute>
auto remembering(Compute compute) {
  using Known = std::unordered_map<int64_t, decltype(compute(0))>;
  return [compute, known = std::make_shared<Known>()](int64_t index) {
    const auto found = known->find(index);
    return (found != known->end() ? found : known->emplace(index, compute(index)).first)->second;
  };
}

}  // namespace tilewright::ops
