// Integer arithmetic that rounds towards minus infinity.
#pragma once

#include <cstdint>

namespace tilewright {

constexpr int64_t floor_div(int64_t a, int64_t b) {
  const int64_t quotient = a / b;
  return a % b != 0 && (a < 0) != (b < 0) ? quotient - 1 : quotient;
}

constexpr int64_t floor_mod(int64_t a, int64_t b) {
  const int64_t rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/// How many pieces of `size` it takes to cover `total`.
constexpr int64_t pieces(int64_t total, int64_t size) { return floor_div(total + size - 1, size); }
constexpr int64_t round_up(int64_t a, int64_t unit) { return pieces(a, unit) * unit; }
constexpr bool is_power_of_two(int64_t a) { return a > 0 && (a & (a - 1)) == 0; }

}  // namespace tilewright
