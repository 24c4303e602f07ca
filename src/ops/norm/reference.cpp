#include "ops/norm/reference.h"

#include <cmath>

namespace tilewright::ops {
namespace {

/// Of a sum in `f32` and the few operations around it, beside the size of its terms.
constexpr double kError = 0x1p-19;
/// Blocks of the backward pass on the largest machine, each of which keeps a row of sums.
constexpr double kMostPartialSums = 4096;
/// The elements by which short rows are made up to whole blocks.
constexpr double kMostPadding = 2048;

struct Moments {
  double mean = 0, factor = 1;

  double normalise(double x) const { return (x - mean) * factor; }
};

template <class Term>
double mean_of(int64_t count, Term term) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += term(i);
  return sum / static_cast<double>(count);
}

auto moments_of_rows(bool is_centred, const Matrix& x, double eps) {
  return remembering([=](int64_t i) {
    std::vector<double> row(x.columns());
    for (int64_t j = 0; j < x.columns(); ++j) row[j] = x.at(i, j);
    const double mean = is_centred ? mean_of(x.columns(), [&](int64_t j) { return row[j]; }) : 0;
    const double variance =
        mean_of(x.columns(), [&](int64_t j) { return (row[j] - mean) * (row[j] - mean); });
    return Moments{mean, 1 / std::sqrt(variance + eps)};
  });
}

double value_or(const MaybeMatrix& vector, int64_t column, double otherwise) {
  return vector ? vector->at(0, column) : otherwise;
}

/// A parameter's gradient.
template <class Term>
Outcome sum_of_rows(const Matrix& like, Term term) {
  return {f32, {like.columns()}, [term, rows = like.rows()](int64_t, int64_t j) {
            Expected sum{0};
            for (int64_t i = 0; i < rows; ++i) {
              const Expected each = term(i, j);
              sum.value += each.value;
              sum.slack += each.slack;
            }
            return sum;
          }};
}

}  // namespace

Reference norm_reference(bool is_centred, const Matrix& x, const MaybeMatrix& weight,
                         const MaybeMatrix& bias, double eps) {
  const auto y = [=, moments = moments_of_rows(is_centred, x, eps)](int64_t i, int64_t j) {
    const double normal = moments(i).normalise(x.at(i, j));
    const double w = value_or(weight, j, 1);
    const double b = value_or(bias, j, 0);
    const double size = (std::abs(normal) + (is_centred ? 1 : 0)) * std::abs(w) + std::abs(b);
    return Expected{normal * w + b, kError * size};
  };
  return {{{x.type, x.shape, y}}};
}

Reference norm_backward_reference(bool is_centred, const Matrix& dy, const Matrix& x,
                                  const MaybeMatrix& weight, double eps) {
  const auto moments = moments_of_rows(is_centred, x, eps);
  const auto normal = [=](int64_t i, int64_t j) { return moments(i).normalise(x.at(i, j)); };
  const auto g = [=](int64_t i, int64_t j) { return dy.at(i, j) * value_or(weight, j, 1); };

  const auto dx = [=, n = x.columns()](int64_t i, int64_t j) {
    const double along = mean_of(n, [&](int64_t k) { return g(i, k) * normal(i, k); });
    const double mean = is_centred ? mean_of(n, [&](int64_t k) { return g(i, k); }) : 0;
    const double spread = std::sqrt(mean_of(n, [&](int64_t k) { return g(i, k) * g(i, k); }));
    const double size = std::abs(g(i, j)) + spread * (1 + std::abs(normal(i, j)));
    return Expected{(g(i, j) - mean - normal(i, j) * along) * moments(i).factor,
                    kError * size * moments(i).factor};
  };
  const auto to_weight = [=](int64_t i, int64_t j) {
    return Expected{dy.at(i, j) * normal(i, j),
                    kError * std::abs(dy.at(i, j)) * (1 + std::abs(normal(i, j)))};
  };
  const auto to_bias = [=](int64_t i, int64_t j) {
    return Expected{dy.at(i, j), kError * std::abs(dy.at(i, j))};
  };

  Reference reference{{{x.type, x.shape, dx}, sum_of_rows(x, to_weight)}};
  if (is_centred) reference.outcomes.push_back(sum_of_rows(x, to_bias));
  const double sums = std::min(x.elements(), kMostPartialSums * static_cast<double>(x.columns()));
  reference.workspace_bytes = (sums + kMostPadding) * sizeof(float) * (is_centred ? 2 : 1);
  return reference;
}

}  // namespace tilewright::ops
