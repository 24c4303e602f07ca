#include "ops/quantize/reference.h"

#include <algorithm>
#include <cmath>

#include "support/formats.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

double in_f32(double x) { return static_cast<float>(x); }

/// What a group's values are divided by, and what they are multiplied by in place of that.
struct Scale {
  double scale, inverse;
};

Scale scale_for(double largest, const Request& request) {
  const double amax = std::max(in_f32(largest), in_f32(request.least_amax));
  const double top = request.scheme.largest_code();
  if (!request.scheme.power_of_two) return {in_f32(amax / top), in_f32(top / amax)};
  double power = std::ldexp(1.0, std::ilogb(amax / top));
  if (power * top < amax) power *= 2;
  return {power, 1 / power};
}

Expected between(double a, double b) { return {(a + b) / 2, std::abs(a - b) / 2}; }

}  // namespace

Reference quantize_reference(const Outcome& x, const Request& request) {
  const Scheme& scheme = request.scheme;
  const int64_t across = pieces(x.columns(), scheme.group);
  // The least and the greatest scale that a group may have.
  const auto scales = remembering([=, rows = x.rows()](int64_t group) {
    const int64_t top = group / across * scheme.group_rows;
    const int64_t left = group % across * scheme.group;
    double low = 0;
    double high = 0;
    for (int64_t i = top; i < std::min(top + scheme.group_rows, rows); ++i) {
      for (int64_t j = left; j < std::min(left + scheme.group, x.columns()); ++j) {
        const auto [value, slack] = x.at(i, j);
        low = std::max(low, std::abs(value) - slack);
        high = std::max(high, std::abs(value) + slack);
      }
    }
    return std::pair(scale_for(low, request), scale_for(high, request));
  });

  const auto code = [=](int64_t i, int64_t j) {
    const auto [least, most] = scales(i / scheme.group_rows * across + j / scheme.group);
    const auto [value, slack] = x.at(i, j);
    Expected scaled = between(in_f32(value * least.inverse), in_f32(value * most.inverse));
    scaled.slack += slack * least.inverse;
    return scaled.slack == 0 ? Expected{nearest_value(scheme.code, scaled.value)} : scaled;
  };
  const auto scale = [=](int64_t i, int64_t j) {
    const auto [least, most] = scales(i * across + j);
    return between(least.scale, most.scale);
  };
  const Shape of_scales = scheme.group_rows == 1
                              ? x.with_columns(across)
                              : Shape{pieces(x.rows(), scheme.group_rows), across};
  return {{{scheme.code, x.shape, code}, {scheme.scale, of_scales, scale}}};
}

Reference quantize_in_place_reference(const Outcome& x, const Request& request) {
  const auto restored = [parts = quantize_reference(x, request).outcomes,
                         group = request.scheme.group](int64_t i, int64_t j) {
    return Expected{in_f32(parts[0].at(i, j).value * parts[1].at(i, j / group).value)};
  };
  return {{{x.type, x.shape, restored}}};
}

Outcome swiglu_reference(const Matrix& gates, const Matrix& ups, std::optional<double> limit,
                         const MaybeMatrix& row_weights) {
  const auto activated = [=, bound = limit.value_or(HUGE_VAL)](int64_t i, int64_t j) {
    const double gate = std::min(gates.at(i, j), bound);
    const double up = std::clamp(ups.at(i, j), -bound, bound);
    const double weight = row_weights ? row_weights->flat(i) : 1;
    const double value = gate / (1 + std::exp(-gate)) * up * weight;
    // The fast exponential's error grows with its argument.
    return Expected{value, std::abs(value) * 0x1p-21 * (2 + std::abs(gate))};
  };
  return {gates.type, gates.shape, activated};
}

Outcome swiglu_reference(const Matrix& x, std::optional<double> limit,
                         const MaybeMatrix& row_weights) {
  const int64_t half = x.columns() / 2;
  const auto up = [=](int64_t i, int64_t j) { return x.at(i, half + j); };
  return swiglu_reference({f32, x.with_columns(half), x.at}, {f32, x.with_columns(half), up}, limit,
                          row_weights);
}

}  // namespace tilewright::ops
