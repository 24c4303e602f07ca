#include "support/formats.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/check.h"

namespace tilewright {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

/// A sign, an exponent and a fraction, with subnormals, in fewer than 32 bits.
struct Narrow {
  int fraction_bits;
  int bias;
  uint64_t overflow;  ///< The code of what is too large: infinity, or the largest number.
};

Narrow narrow(Type type) {
  if (type == f16) return {10, 15, 0x7C00};
  if (type == bf16) return {7, 127, 0x7F80};
  if (type == e4m3) return {3, 7, 0x7E};
  if (type == e5m2) return {2, 15, 0x7B};
  TILE_CHECK(type == e2m1);
  return {1, 1, 0x7};
}

uint64_t shift_right_to_even(uint64_t value, int shift) {
  if (shift >= 63) return 0;
  return (value + (uint64_t{1} << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

uint64_t encode_narrow(Type type, double value) {
  const auto [fraction_bits, bias, overflow] = narrow(type);
  const uint64_t sign_bit = uint64_t{1} << (type.bits - 1);
  if (std::isnan(value)) return sign_bit - 1;

  const auto bits = std::bit_cast<uint64_t>(value);
  const int exponent = static_cast<int>((bits >> 52) & 0x7FF) - 1023;
  const uint64_t significand = (bits & ((uint64_t{1} << 52) - 1)) | uint64_t{1} << 52;
  const int kept = std::max(exponent, 1 - bias);
  // The leading one adds 1 to the exponent field, and so does a carry out of the fraction.
  const uint64_t code = (static_cast<uint64_t>(kept + bias - 1) << fraction_bits) +
                        shift_right_to_even(significand, 52 - fraction_bits + kept - exponent);
  return (std::signbit(value) ? sign_bit : 0) | std::min(code, overflow);
}

/// The significand is the leading one alone, which is odd: a tie rounds up.
uint64_t encode_e8m0(double value) {
  if (std::isnan(value)) return 0xFF;
  const uint64_t rounded = std::bit_cast<uint64_t>(std::abs(value)) + (uint64_t{1} << 51);
  return std::clamp(static_cast<int>(rounded >> 52) - 1023 + 127, 0, 254);
}

}  // namespace

double decode(Type scalar, uint64_t bits) {
  TILE_CHECK(scalar.is_float() && scalar.lanes == 1);
  if (scalar == f64) return std::bit_cast<double>(bits);
  if (scalar.bits == 32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (scalar == f16) return f16_to_float(static_cast<uint16_t>(bits));
  if (scalar == bf16) return bf16_to_float(static_cast<uint16_t>(bits));
  const auto byte = static_cast<uint8_t>(bits);
  if (scalar == e4m3) return e4m3_to_float(byte);
  if (scalar == e5m2) return e5m2_to_float(byte);
  if (scalar == e8m0) return byte == 0xFF ? kNaN : std::ldexp(1.0, byte - 127);
  constexpr double kE2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (byte & 8) != 0 ? -kE2M1[byte & 7] : kE2M1[byte & 7];
}

uint64_t encode(Type scalar, double value) {
  TILE_CHECK(scalar.is_float() && scalar.lanes == 1);
  if (scalar == f64) return std::isnan(value) ? ~uint64_t{0} >> 1 : std::bit_cast<uint64_t>(value);
  if (scalar.bits == 32) {
    return std::isnan(value) ? 0x7FFFFFFF : std::bit_cast<uint32_t>(static_cast<float>(value));
  }
  return scalar == e8m0 ? encode_e8m0(value) : encode_narrow(scalar, value);
}

double nearest_value(Type scalar, double value) {
  return scalar.is_float() ? decode(scalar, encode(scalar, value)) : std::nearbyint(value);
}

}  // namespace tilewright
