// Floating-point formats: from bits to values and back.
#pragma once

#include <bit>
#include <cstdint>

#include "tilewright/type.h"

namespace tilewright {

/// The type that sums are kept in: `f32` for a narrower float, and otherwise the same.
inline Type summed_as(Type scalar) { return scalar.is_float() && scalar != f64 ? f32 : scalar; }

/// The value of the low `scalar.bits` bits of `bits`, for any float type. It is always exact.
double decode(Type scalar, uint64_t bits);

/// Rounds once, to nearest even, keeping subnormals and -0. The 8- and 4-bit types saturate,
/// infinities included. As on the GPU, a NaN loses its sign and payload and becomes all ones after
/// the sign bit; `e2m1` has no NaN, so there that is 6. `e8m0` drops the sign, and `tf32` is `f32`.
uint64_t encode(Type scalar, double value);

/// The nearest value of a float type, as `encode` finds it; or the nearest even integer on a tie.
double nearest_value(Type scalar, double value);

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FFF;
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

inline float f16_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = bits & 0x7FFFU;
  float magnitude = std::bit_cast<float>((rest << 13) + (112U << 23));
  if (rest < 0x400) magnitude = static_cast<float>(rest) * 0x1p-24F;
  if (rest >= 0x7C00) magnitude = std::bit_cast<float>(rest << 13 | 0x7F800000);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) | sign);
}

inline uint16_t float_to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t rest = bits & 0x7FFFFFFF;
  if (rest > 0x7F800000) return 0x7FFF;
  if (rest >= 0x47800000) return static_cast<uint16_t>(sign | 0x7C00);
  if (rest < 0x38800000) {
    // The last place of 0.5f is the spacing of f16's subnormals, so the addition does the rounding.
    const float shifted = std::bit_cast<float>(rest) + 0.5F;
    return static_cast<uint16_t>(sign | (std::bit_cast<uint32_t>(shifted) - 0x3F000000));
  }
  return static_cast<uint16_t>(sign | (rest - (112U << 23) + 0xFFF + ((rest >> 13) & 1)) >> 13);
}

inline float e5m2_to_float(uint8_t bits) { return f16_to_float(static_cast<uint16_t>(bits << 8)); }

inline float e4m3_to_float(uint8_t bits) {
  if ((bits & 0x7F) == 0x7F) return std::bit_cast<float>(0x7FFFFFFF);
  return f16_to_float(static_cast<uint16_t>((bits & 0x80) << 8 | (bits & 0x7F) << 7)) * 256.0F;
}

}  // namespace tilewright
