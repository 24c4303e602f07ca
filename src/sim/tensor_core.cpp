#include "sim/tensor_core.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "support/formats.h"

namespace tilewright::sim {
namespace {

// Four rows at a time, in the vectors that every processor has.
constexpr int kWidth = 4;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

constexpr float kZeroExponent = -1000;
constexpr float kSpecialExponent = 4000;
/// Between these, no term that survives the cut overflows or underflows a float.
constexpr float kLowestQuick = -90, kHighestQuick = 100;

Floats load(const float* values) {
  Floats vector;
  std::memcpy(&vector, values, sizeof vector);
  return vector;
}

Floats larger(Floats a, Floats b) { return a > b ? a : b; }

/// A subnormal has the smallest normal exponent of its type.
float exponent_of(float value, int smallest) {
  const int field = static_cast<int>(std::bit_cast<uint32_t>(value) >> 23 & 0xFF);
  if (value == 0) return kZeroExponent;
  return field == 0xFF ? kSpecialExponent : static_cast<float>(std::max(field - 127, smallest));
}

int smallest_exponent(Type type) {
  if (type == e4m3) return -6;
  return type == f16 || type == e5m2 ? -14 : -126;
}

double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

template <int Bits, class Decode>
void decode_line(const TensorCore::Line& line, float* values, Decode decode) {
  for (int k = 0; k < 256 / Bits; ++k) {
    values[k] = static_cast<float>(decode(line[k * Bits / 32] >> (k * Bits % 32)));
  }
}

}  // namespace

TensorCore::TensorCore(Unit unit, MmaTypes types, const std::array<Line, kRows>& a)
    : types_(types), depth_(256 / types.a.bits) {
  const bool fp8 = types.a.is_float() && types.a.bits == 8;
  emulated_ = fp8 && unit == Unit::HopperMma;
  if (unit == Unit::AmpereMma) aligned_bits_ = 24;
  if (unit == Unit::AmpereMma || emulated_) passes_ = 2;
  if (fp8 && !emulated_) aligned_bits_ = result_bits_ = 13;

  Factors line;
  for (int row = 0; row < kRows; ++row) {
    unpack(types.a, a[row], line);
    for (int k = 0; k < depth_; ++k) {
      a_value_[k][row] = line.value[k];
      a_exponent_[k][row] = line.exponent[k];
    }
  }
}

void TensorCore::unpack(Type type, const Line& line, Factors& out) {
  float* values = out.value.data();
  if (type == f16) {
    decode_line<16>(line, values, [](uint32_t x) { return f16_to_float(x); });
  } else if (type == bf16) {
    decode_line<16>(line, values, [](uint32_t x) { return bf16_to_float(x); });
  } else if (type == e4m3) {
    decode_line<8>(line, values, [](uint32_t x) { return e4m3_to_float(x); });
  } else if (type == e5m2) {
    decode_line<8>(line, values, [](uint32_t x) { return e5m2_to_float(x); });
  } else if (type == i8) {
    decode_line<8>(line, values, [](uint32_t x) { return static_cast<int8_t>(x); });
  } else if (type == u8) {
    decode_line<8>(line, values, [](uint32_t x) { return x & 0xFF; });
  } else if (type == i4) {
    decode_line<4>(line, values, [](uint32_t x) { return static_cast<int32_t>(x << 28) >> 28; });
  } else if (type.bits == 4) {
    decode_line<4>(line, values, [](uint32_t x) { return x & 0xF; });
  } else {
    decode_line<32>(line, values, [](uint32_t x) { return std::bit_cast<float>(x & ~0x1FFFU); });
  }
  const int smallest = smallest_exponent(type);
  const int depth = 256 / type.bits;
  for (int k = 0; k < depth; ++k) out.exponent[k] = exponent_of(values[k], smallest);
}

void TensorCore::accumulate(const Line& b, Column& d) const {
  Factors column;
  unpack(types_.b, b, column);
  if (types_.d.is_integer()) return add_integers(column, d);

  Column partial{};
  const int part = depth_ / passes_;
  for (int k = 0; k < depth_; k += part) add_floats(column, k, k + part, emulated_ ? partial : d);
  for (int row = 0; emulated_ && row < kRows; ++row) {
    d[row] = encode(types_.d, decode(types_.d, d[row]) + decode(types_.d, partial[row]));
  }
}

/// The products add up to less than 2^24, so floats hold them exactly.
void TensorCore::add_integers(const Factors& b, Column& d) const {
  for (int row = 0; row < kRows; row += kWidth) {
    Floats sum{};
    for (int k = 0; k < depth_; ++k) sum += load(&a_value_[k][row]) * b.value[k];
    for (int i = 0; i < kWidth; ++i) d[row + i] += static_cast<int32_t>(sum[i]);
  }
}

void TensorCore::add_floats(const Factors& b, int begin, int end, Column& d) const {
  const bool half = types_.d == f16;
  for (int row = 0; row < kRows; row += kWidth) {
    Floats c{};
    Floats top{};
    for (int i = 0; i < kWidth; ++i) {
      c[i] = half ? f16_to_float(d[row + i]) : std::bit_cast<float>(d[row + i]);
      top[i] = exponent_of(c[i], half ? -14 : -126);
    }
    for (int k = begin; k < end; k += 2) {
      top = larger(top, larger(load(&a_exponent_[k][row]) + b.exponent[k],
                               load(&a_exponent_[k + 1][row]) + b.exponent[k + 1]));
    }

    // Scaled so that the last kept place is 1, a term is cut by its conversion to an integer.
    const Ints quick = (top >= kLowestQuick) & (top <= kHighestQuick);
    const Ints shift = aligned_bits_ - (__builtin_convertvector(top, Ints) & quick);
    const auto scale = std::bit_cast<Floats>((shift + 127) << 23);
    const auto cut = [&](Floats term) {
      return __builtin_convertvector(
          std::bit_cast<Floats>(std::bit_cast<Ints>(term * scale) & quick), Ints);
    };
    Ints even = cut(c);  // Two sums, since 16 terms of 27 bits would overflow one.
    Ints odd{};
    for (int k = begin; k < end; k += 2) {
      even += cut(load(&a_value_[k][row]) * b.value[k]);
      odd += cut(load(&a_value_[k + 1][row]) * b.value[k + 1]);
    }
    for (int i = 0; i < kWidth; ++i) {
      const double sum = static_cast<double>(even[i]) + odd[i];
      d[row + i] = finish(quick[i] != 0 ? sum * power_of_two(-shift[i])
                                        : exact_sum(b, begin, end, row + i, c[i], top[i]));
    }
  }
}

/// The sum for any operands at all, `top` being the largest exponent among its terms.
double TensorCore::exact_sum(const Factors& b, int begin, int end, int row, float c,
                             float top) const {
  if (top < kZeroExponent / 2) return 0;
  const int place = static_cast<int>(std::clamp(top, -133.0F, 256.0F)) - aligned_bits_;
  double sum = std::trunc(c * power_of_two(-place));
  for (int k = begin; k < end; ++k) {
    sum += std::trunc(double{a_value_[k][row]} * b.value[k] * power_of_two(-place));
  }
  return sum * power_of_two(place);
}

/// The bits of the result. A zero is always positive.
uint32_t TensorCore::finish(double sum) const {
  if (types_.d.bits == 16) {
    const auto bits = static_cast<uint32_t>(encode(f16, sum));
    return bits == 0x8000 ? 0 : bits;
  }
  const double magnitude = std::abs(sum);
  if (magnitude >= 0x1p-126 && magnitude < 0x1p128) {
    const uint64_t kept = std::bit_cast<uint64_t>(sum) & ~uint64_t{0} << (52 - result_bits_);
    return std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(kept)));
  }
  if (std::isnan(sum)) return 0x7FFFFFFF;
  const uint32_t bits = magnitude >= 0x1p128 ? 0x7F800000
                                             : static_cast<uint32_t>(magnitude * 0x1p149) &
                                                   ~0U << (23 - result_bits_);
  return sum < 0 && bits != 0 ? bits | 0x80000000 : bits;
}

}  // namespace tilewright::sim
