#include "ops/formats/woven.h"

#include "ops/parameters.h"
#include "support/integers.h"
#include "tilewright/math.h"

namespace tilewright::ops {
namespace {

/// An `e2m1` whose bits are put in their places in a `bf16` is too small by this factor.
constexpr double kRebias = 0x1p126;

Expr word(int64_t bits) { return cast(u32, bits); }

/// A register's two codes, with nothing else in their lanes. An odd register's lie 4 bits up.
struct Pair {
  Pair(const Expr& codes, const Expr& place)
      : is_odd(place % 2 == 1),
        bits(codes >> cast(u32, place / 2 * 8) & either(0x000F000F, 0x00F000F0)) {}

  Expr either(int64_t if_even, int64_t if_odd) const {
    return select(is_odd, word(if_odd), word(if_even));
  }

  Expr is_odd, bits;
};

/// The two codes of a register, as `bf16`s that are still to be multiplied by `kRebias`.
Expr placed_e2m1(const Expr& codes, const Expr& place) {
  const Expr turn = cast(u32, 3 * place);
  // No rotation suits the bits that the first three leave. This product has three copies of them.
  const Expr last = (codes & word(0x001B001B)) * word(0x1084);
  return select(place == 3, last, codes >> turn | codes << (-turn & word(31))) & word(0x81C081C0);
}

/// In both lanes, the 16 bits `base + step * number`.
Expr stepped(Type type, const Expr& number, int base, int step) {
  constexpr int64_t kBoth = 0x10001;
  return reinterpret(type.with_lanes(2),
                     cast(u32, cast(i32, number)) * word(step * kBoth) + word(base * kBoth));
}

/// A scale of `e2m1`, times `kRebias` and the gain.
Expr factor_of(const Expr& stored) {
  return stored.type() == e8m0 ? stepped(bf16, reinterpret(u8, stored), 126 << 7, 1 << 7)
                               : stepped(bf16, stored, 240 << 7, 1 << 4);
}

Expr in_both(Type type, const Expr& scale) {
  return scale.type() == type ? stepped(type, reinterpret(u16, scale), 0, 1)
                              : cast(type.with_lanes(2), cast(f32, scale));
}

/// Up to 255, the bits of a `bf16` are its value in units of 2^-133. One `fma` makes that 2^-7, and
/// subtracts the zero.
Expr widen_to_bf16(const Pair& pair, const Expr& zero, const Expr& scale) {
  constexpr Type kPacked = bf16.with_lanes(2);
  const Expr up = reinterpret(kPacked, pair.either(0x7E807E80, 0x7C807C80));  // 2^126 or 2^122.
  const Expr offset = fma(stepped(bf16, zero, 128, 1), -0x1p126, (128 - 8) * 0x1p-7);
  return fma(reinterpret(kPacked, pair.bits), up, offset) * (in_both(bf16, scale) * 0x1p7);
}

/// In the lowest bits of 1024, a number adds itself to it.
Expr widen_to_f16(const Pair& pair, const Expr& zero, const Expr& scale) {
  constexpr Type kPacked = f16.with_lanes(2);
  const Expr down = reinterpret(kPacked, pair.either(0x3C003C00, 0x2C002C00));  // 1 or 1 / 16.
  const Expr lift = reinterpret(kPacked, pair.either(0x57805780, 0x64386438));  // 120 or 1080.
  const Expr offset = lift - stepped(f16, zero, 0x6400 + 128, 1);
  return fma(reinterpret(kPacked, pair.bits | word(0x64006400)), down, offset) *
         in_both(f16, scale);
}

/// Of two factors that a `bf16` holds. Added to 2^16 times itself, the product keeps just that
/// type's digits, and rounds to even.
Expr product_in_bf16(const Expr& a, const Expr& b) {
  return fma(a, b * -0x1p16, ieee_mul(a, b * (0x1p16 + 1)));
}

}  // namespace

int64_t Woven::words(int64_t columns) const {
  return round_up(pieces(columns, per_word()), kPadding);
}

int Woven::position_of(int64_t k, int bit) const {
  const auto lane = static_cast<int>(k % lanes()) * (32 / lanes());
  const auto place = static_cast<int>(register_of(k));
  if (traits(format).code != e2m1) return lane + place * bits() + bit;
  return (lane +
          (place < 3 ? std::array{6, 7, 8, 15}[bit] + 3 * place : std::array{4, 0, 1, 3}[bit])) %
         32;
}

double Woven::gain() const {
  // Ternary codes stay in the top bits of their bytes. Any `e4m3` times 2^119 is still a `bf16`.
  return format == Format::Ternary ? 64 : (format == Format::Nvfp4 ? 0x1p-7 : 1);
}

Expr Woven::scale_of(const Expr& stored) const {
  if (format != Format::Nvfp4) return stored;
  return reinterpret(f32, (cast(i32, stored) << 20) + (240 << 23)) * (1 / (kRebias * gain()));
}

Expr Woven::value(Type operand, const Source& source, const Expr& k) const {
  const Expr lane = k % lanes() * (32 / lanes());
  if (traits(format).code == e2m1) {
    const Expr pair = placed_e2m1(source.word, register_of(k));
    const Expr code = (pair >> word(6) | pair >> word(12)) >> cast(u32, lane);
    return cast(f32, reinterpret(e2m1, cast(Type{Type::UInt, 4}, code))) *
           (cast(f32, source.scale) * gain());
  }
  const Expr field = source.word >> cast(u32, lane + register_of(k) * bits());
  if (format == Format::Ternary) return reinterpret(i32, field << word(30)) >> 30 << 6;
  const Expr steps = cast(f32, cast(i32, field & word(15)) - (cast(i32, source.zero) + flipped()));
  const Expr scale = cast(f32, cast(operand, source.scale));
  return operand == bf16 ? product_in_bf16(steps, scale) : cast(f32, cast(operand, steps * scale));
}

Expr Woven::widen(Type operand, const Source& source, const Expr& k) const {
  const Expr place = register_of(k);
  if (format == Format::Ternary)
    return reinterpret(i8.with_lanes(4),
                       source.word << cast(u32, 6 - 2 * place) & word(0xC0C0C0C0));
  if (format != Format::Int4)
    return reinterpret(bf16.with_lanes(2), placed_e2m1(source.word, place)) *
           factor_of(source.scale);
  const Pair pair(source.word, place);
  return (operand == f16 ? widen_to_f16 : widen_to_bf16)(pair, source.zero, source.scale);
}

Kernel WeaveRecipe::build() const {
  constexpr int kPerBlock = 256;
  KernelBuilder kernel("weave");
  const Expr rows = kernel.dynamic("rows");
  const Expr count = kernel.dynamic("count");
  const Tensor bytes = kernel.input("bytes", u8, {rows, kernel.dynamic("length")});
  const Tensor words = kernel.input("words", u32, {rows, count});
  const Type type = Coding{woven.format}.scale_type(f32);
  const Scales given(kernel, "given", type);
  const Tensor outer = kernel.input("outer", f32, {rows});
  const Expr groups = kernel.dynamic("groups");
  const Tensor scales = kernel.input("scales", woven.stored(type), {rows, groups});

  for (const Expr& row : grid({rows}, {.threads = kPerBlock})) {
    const auto scale = [&](const Expr& group) {
      return cast(f32, given(row, min(group, groups - 1)));
    };
    const auto code = [&](const Expr& k) {
      const Expr field = cast(i32, bytes(row, k / (8 / bits))) >> k % (8 / bits) * bits;
      const Expr own = (field & ((1 << woven.bits()) - 1)) ^ woven.flipped();
      if (woven.format != Format::Nvfp4) return own;
      const Expr factor = let("factor", scale(k / woven.group));
      return select(factor == 0.0 || k >= 2 * bytes.shape()[1], 0,
                    own ^ select(factor < 0.0, 8, 0));
    };
    for (const Expr& at : parallel(count)) {
      Expr all = word(0);
      for (int field = 0; field < woven.per_word(); ++field) {
        const Expr own = let("code", cast(u32, code(woven.column_of(at, field))));
        for (int bit = 0; bit < woven.bits(); ++bit)
          all = all | (own >> word(bit) & word(1))
                          << word(woven.position_of(woven.column_of(0, field), bit));
      }
      words(row, at) = all;
    }
    if (traits(woven.format).code != e2m1) continue;
    for (const Expr& group : parallel(groups)) {
      scales(row, group) =
          woven.format == Format::Mxfp4
              ? ieee_div(scale(group), outer(row))
              : clamp((Scheme::magnitude(scale(group)) >> 20) - ((127 - 6) << 3), -128, 127);
    }
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
