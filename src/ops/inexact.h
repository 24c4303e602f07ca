// Arithmetic for references that also bounds the error of doing the same in `f32`.
#pragma once

#include <algorithm>

#include "ops/reference.h"

namespace tilewright::ops {

struct Inexact {
  /// Of one operation, with room for another order of a few, and for subnormals.
  static constexpr double kRounding = 0x1p-22;
  static constexpr double kLeast = 0x1p-126;

  Inexact(double value = 0, double slack = 0) : value(value), slack(slack) {}
  operator Expected() const { return {value, slack}; }

  double size() const { return std::abs(value) + slack; }
  Inexact rounded() const { return {value, slack + kRounding * size() + kLeast}; }
  /// For a function that only rises or only falls.
  Inexact through(double (*function)(double)) const {
    const double middle = function(value);
    const double below = std::abs(function(value - slack) - middle);
    return Inexact(middle, std::max(below, std::abs(function(value + slack) - middle))).rounded();
  }

  friend Inexact operator+(const Inexact& a, const Inexact& b) {
    return {a.value + b.value, a.rounded().slack + b.rounded().slack};
  }
  friend Inexact operator-(const Inexact& a) { return {-a.value, a.slack}; }
  friend Inexact operator-(const Inexact& a, const Inexact& b) { return a + -b; }
  friend Inexact operator*(const Inexact& a, const Inexact& b) {
    return Inexact(a.value * b.value, a.slack * b.size() + b.slack * std::abs(a.value)).rounded();
  }

  double value, slack;
};

/// A sum in any order. It may lose `loss` of its terms' magnitudes.
template <class Term>
Inexact inexact_sum(int64_t count, const Term& term, double loss = 0x1p-20) {
  Inexact sum;
  for (int64_t i = 0; i < count; ++i) {
    const Inexact each = term(i);
    sum.value += each.value;
    sum.slack += each.slack + loss * std::abs(each.value);
  }
  return sum;
}

inline Inexact inexact_sigmoid(const Inexact& x) {
  return x.rounded().through([](double z) { return 1 / (1 + std::exp(-z)); }).rounded();
}

/// One over the root of `eps` plus the mean of the squares.
template <class Term>
Inexact inverse_rms(int64_t count, const Term& term, double eps) {
  const Inexact squares = inexact_sum(count, [&](int64_t i) {
    const Inexact each = term(i);
    return each * each;
  });
  return (squares * (1 / static_cast<double>(count)) + eps).through([](double mean) {
    return 1 / std::sqrt(std::max(mean, 0.0));
  });
}

/// An extent counted from the last, which is 0. It is 1 if the tensor has none there.
inline int64_t extent_from_end(const Matrix& tensor, size_t place) {
  return place < tensor.shape.size() ? tensor.shape[tensor.shape.size() - 1 - place] : 1;
}

/// The tensor's shape, with others in place of its last `dropped` extents.
inline std::vector<int64_t> with_last(const Matrix& tensor, size_t dropped,
                                      const std::vector<int64_t>& others) {
  std::vector<int64_t> shape = tensor.shape;
  shape.resize(shape.size() - std::min(dropped, shape.size()));
  shape.insert(shape.end(), others.begin(), others.end());
  return shape;
}

}  // namespace tilewright::ops
