#include "ops/quantize/scheme.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "tilewright/math.h"

namespace tilewright::ops {
namespace {

constexpr int kExponentBits = 0x7F800000;
constexpr int kFractionBits = 0x007FFFFF;
constexpr int kBitsOfOne = 0x3F800000;

Expr amax_bits(const Expr& largest, const Expr& least_amax) {
  return max(largest, reinterpret(i32, least_amax));
}

/// The least power of two that is not below `amax / top`. Floats' bits subtract as logarithms do.
Expr power_bits(const Expr& amax, double top) {
  const int top_bits = std::bit_cast<int>(static_cast<float>(top));
  return (amax + (kBitsOfOne + kFractionBits - top_bits)) & kExponentBits;
}

Expr unless_broken(const Expr& largest, const Expr& value) {
  return select(largest < kExponentBits, value, std::numeric_limits<double>::quiet_NaN());
}

}  // namespace

double Scheme::largest_code() const { return code == e4m3 ? 448 : (code == e2m1 ? 6 : 127); }

double Scheme::least_amax(double floor) const {
  return std::clamp<double>(floor, largest_code() * std::numeric_limits<float>::min(),
                            std::numeric_limits<float>::max());
}

Expr Scheme::magnitude(const Expr& x) { return reinterpret(i32, cast(f32, x)) & INT32_MAX; }

Expr Scheme::scale_for(const Expr& largest, const Expr& least_amax) const {
  const Expr amax = amax_bits(largest, least_amax);
  return unless_broken(largest, power_of_two ? reinterpret(f32, power_bits(amax, largest_code()))
                                             : ieee_div(reinterpret(f32, amax), largest_code()));
}

Expr Scheme::inverse_for(const Expr& largest, const Expr& least_amax) const {
  const Expr amax = amax_bits(largest, least_amax);
  return unless_broken(
      largest, power_of_two ? reinterpret(f32, 2 * kBitsOfOne - power_bits(amax, largest_code()))
                            : ieee_div(largest_code(), reinterpret(f32, amax)));
}

Expr Scheme::encode(const Expr& x, const Expr& inverse) const {
  const Expr scaled = cast(f32, x) * inverse;
  if (code.is_float()) return cast(code, scaled);
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. None is beyond 127.
  return cast(code, reinterpret(i32, ieee_add(scaled, 0x1.8p23)));
}

}  // namespace tilewright::ops
