#include "support/hash.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "support/check.h"

namespace tilewright {
namespace {

using State = std::array<uint32_t, 8>;
constexpr size_t kBlockBytes = 64;

/// FIPS 180-4 defines its constants as the first 32 fraction bits of roots of the first primes.
template <size_t N>
std::array<uint32_t, N> roots_of_primes(double exponent) {
  std::array<uint32_t, N> words{};
  for (size_t count = 0, n = 2; count < N; ++n) {
    size_t divisor = 2;
    while (n % divisor != 0) ++divisor;
    if (divisor < n) continue;
    const double root = std::pow(static_cast<double>(n), exponent);
    words[count++] = static_cast<uint32_t>((root - std::floor(root)) * 0x1p32);
  }
  return words;
}

void absorb(State& state, std::string_view block) {
  using std::rotr;
  static const auto constants = roots_of_primes<64>(1.0 / 3);
  std::array<uint32_t, 64> w{};
  for (size_t i = 0; i < kBlockBytes; ++i)
    w[i / 4] = w[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  for (size_t i = 16; i < 64; ++i) {
    w[i] = w[i - 16] + (rotr(w[i - 15], 7) ^ rotr(w[i - 15], 18) ^ w[i - 15] >> 3) + w[i - 7] +
           (rotr(w[i - 2], 17) ^ rotr(w[i - 2], 19) ^ w[i - 2] >> 10);
  }
  State next = state;
  for (size_t i = 0; i < 64; ++i) {
    const auto [a, b, c, d, e, f, g, h] = next;
    const uint32_t x =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + constants[i] + w[i];
    const uint32_t y = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    next = {x + y, a, b, c, d + x, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += next[i];
}

}  // namespace

std::string content_hash(std::string_view content) {
  std::string padded = std::string(content) + '\x80';
  padded.resize((padded.size() + 8 + kBlockBytes - 1) / kBlockBytes * kBlockBytes - 8);
  const uint64_t bits = uint64_t{content.size()} * 8;
  for (int shift = 56; shift >= 0; shift -= 8) padded += static_cast<char>(bits >> shift);

  State state = roots_of_primes<8>(0.5);
  for (size_t at = 0; at < padded.size(); at += kBlockBytes) {
    absorb(state, std::string_view(padded).substr(at, kBlockBytes));
  }
  std::string digits;
  for (const uint32_t word : state) digits += format("{:08x}", word);
  return digits;
}

}  // namespace tilewright
