#include "ops/gguf/blocks.h"

#include "tilewright/math.h"

namespace tilewright::ops {
namespace {

using Block = const BlockBytes&;

Expr each_byte(uint32_t bits) { return cast(u32, int64_t{bits} * 0x01010101); }
Expr number(const Expr& bits) { return cast(f32, cast(i32, bits)); }

/// So many bits of each of four bytes, moved from one place to another.
Expr field(const Expr& word, int from, int count, int to = 0) {
  const Expr moved = from >= to ? word >> (from - to) : word << (to - from);
  return moved & each_byte(((1 << count) - 1) << to);
}

// The ways in which the bits of value `i` are laid out from an offset.

/// The two nibbles of a byte are values `apart` apart.
Expr nibbles(Block b, int offset, int i, int apart) {
  return field(b.word(offset + i / (2 * apart) * apart + i % apart), i / apart % 2 * 4, 4);
}
Expr pairs(Block b, int offset, int i, int to = 0) {
  return field(b.word(offset + i / 128 * 32 + i % 32), i / 32 % 4 * 2, 2, to);
}
Expr bits(Block b, int offset, int i, int to) {
  return field(b.word(offset + i % 32), i / 32, 1, to);
}
/// One word has a bit for each value.
Expr fifth_bits(Block b, int offset, int i) {
  return ((b.word(offset) >> i & 15) * 0x02040810) & each_byte(0x10);
}

Decoded q4_0(Block b, int i) { return {nibbles(b, 2, i, 16), b.half(0)}; }
Decoded q4_1(Block b, int i) { return {nibbles(b, 4, i, 16), b.half(0), -b.half(2)}; }
Decoded q5_0(Block b, int i) { return {nibbles(b, 6, i, 16) | fifth_bits(b, 2, i), b.half(0)}; }
Decoded q8_0(Block b, int i) { return {b.word(2 + i) ^ each_byte(128), b.half(0)}; }

Decoded q5_1(Block b, int i) {
  return {nibbles(b, 8, i, 16) | fifth_bits(b, 4, i), b.half(0), -b.half(2)};
}

Decoded iq4_nl(Block b, int i) {
  constexpr std::array<uint8_t, 16> kLevels{1,   24,  45,  63,  79,  93,  106, 118,
                                            129, 141, 153, 166, 181, 197, 217, 241};
  return {look_up_bytes(nibbles(b, 2, i, 16), kLevels), b.half(0)};
}

/// Twice each e2m1 is a whole number. Half of the scale is subnormal for the two least exponents.
Decoded mxfp4(Block b, int i) {
  constexpr std::array<uint8_t, 16> kLevels{12, 13, 14, 15, 16, 18, 20, 24,
                                            12, 11, 10, 9,  8,  6,  4,  0};
  const Expr exponent = cast(i32, b.byte(0));
  return {look_up_bytes(nibbles(b, 1, i, 16), kLevels),
          reinterpret(f32, max((exponent - 1) << 23, (min(exponent, 1) + 1) << 21))};
}

Decoded q2_k(Block b, int i) {
  const Expr both = b.byte(i / 16);
  return {pairs(b, 16, i), b.half(80) * number(both & 15), b.half(82) * number(both >> 4)};
}

Decoded q3_k(Block b, int i) {
  const int j = i / 16;
  const Expr low = b.byte(96 + j % 8) >> (j / 8 * 4) & 15;
  const Expr high = b.byte(104 + j % 4) >> (j / 4 * 2) & 3;
  return {pairs(b, 32, i) | bits(b, 0, i, 2), b.half(108) * (number(low | high << 4) - 32.0)};
}

/// Twelve bytes hold six bits for each of eight scales and eight minimums.
Decoded with_six_bit_scales(Block b, int i, const Expr& codes) {
  const int j = i / 32;
  const auto six_bits = [&](int which) {
    const Expr own = b.byte(4 + 4 * which + j % 4);
    return number(j < 4 ? own & 63 : (b.byte(8 + j) >> 4 * which & 15) | (own >> 6) << 4);
  };
  return {codes, b.half(0) * six_bits(0), b.half(2) * six_bits(1)};
}

Decoded q4_k(Block b, int i) { return with_six_bit_scales(b, i, nibbles(b, 16, i, 32)); }

Decoded q5_k(Block b, int i) {
  return with_six_bit_scales(b, i, nibbles(b, 48, i, 32) | bits(b, 16, i, 4));
}

Decoded q6_k(Block b, int i) {
  return {nibbles(b, 0, i, 64) | pairs(b, 128, i, 4),
          b.half(208) * number(cast(i8, b.byte(192 + i / 16)))};
}

/// A byte is a fraction in base 3. To multiply it by 3 drops its first digit, which is the carry.
Decoded tq1_0(Block b, int i) {
  const int first = i < 160 ? 0 : (i < 240 ? 160 : 240);
  const int width = i < 160 ? 32 : (i < 240 ? 16 : 4);
  const int power = std::array{1, 3, 9, 27, 81}.at((i - first) / width);
  const Expr word = b.word(first / 5 + (i - first) % width);
  const auto carries = [&](const Expr& two) { return ((two & 0xFF00FF) * power & 0xFF00FF) * 3; };
  return {(carries(word) >> 8 & 0x30003) | (carries(word >> 8) & 0x3000300), b.half(52)};
}

Decoded two_bits(const Expr& word, int from, const Expr& scale) {
  return {field(word, from, 2, from % 4), scale, {}, from % 4};
}

Decoded tq2_0(Block b, int i) {
  return two_bits(b.word(i / 128 * 32 + i % 32), i / 32 % 4 * 2, b.half(64));
}
Decoded i2_s(Block b, int i) { return two_bits(b.word(i % 32), 6 - i / 32 * 2, 1.0); }
Expr threes(const Expr& word) { return word & word >> 1 & each_byte(0x55); }

constexpr auto kFormats = std::to_array<BlockFormat>({
    {"gguf_q4_0", 32, 18, 2, 32, 8, q4_0},
    {"gguf_q4_1", 32, 20, 0, 32, 0, q4_1},
    {"gguf_q5_0", 32, 22, 2, 32, 16, q5_0},
    {"gguf_q5_1", 32, 24, 0, 32, 0, q5_1},
    {"gguf_q8_0", 32, 34, 2, 32, 128, q8_0},
    {"gguf_iq4_nl", 32, 18, 2, 32, 128, iq4_nl},
    {"gguf_mxfp4", 32, 17, 1, 32, 12, mxfp4},
    {"gguf_q2_k", 256, 84, 0, 16, 0, q2_k},
    {"gguf_q3_k", 256, 110, 0, 16, 4, q3_k},
    {"gguf_q4_k", 256, 144, 0, 32, 0, q4_k},
    {"gguf_q5_k", 256, 176, 0, 32, 0, q5_k},
    {"gguf_q6_k", 256, 210, 0, 16, 32, q6_k},
    {"gguf_tq1_0", 256, 54, 0, 32, 1, tq1_0},
    {"gguf_tq2_0", 256, 66, 0, 128, 1, tq2_0},
    {"gguf_i2_s", 128, 32, 0, 128, 1, i2_s, threes},
});

}  // namespace

BlockBytes::BlockBytes(int first_word, int words, Words word, Expr spare, Keep keep)
    : first_word_(first_word),
      end_of_words_(first_word + 4 * words),
      word_(std::move(word)),
      spare_(std::move(spare)),
      keep_(std::move(keep)) {}

Expr BlockBytes::byte(int offset) const {
  if (is_spare(offset)) return cast(u32, spare_);
  return word(offset) >> ((offset - first_word_) % 4 * 8) & 255;
}

Expr BlockBytes::half(int offset) const {
  Expr& known = halves_[offset];
  if (known.defined()) return known;
  const auto in_word = [&] {
    return reinterpret(f16, cast(u16, word(offset) >> ((offset - first_word_) % 4 * 8)));
  };
  return known = keep_(cast(f32, is_spare(offset) ? spare_ : in_word()));
}

const BlockFormat* block_format(const Checker& call, std::string_view name) {
  if (!name.starts_with("gguf")) return nullptr;
  std::vector<std::string_view> names;
  for (const BlockFormat& format : kFormats) names.push_back(format.name);
  return &kFormats.at(call.choose("format", name, names));
}

}  // namespace tilewright::ops
