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

/// Still to be multiplied by `kRebias`.
Expr widen_e2m1(const Pair& pair) {
  // The product has two copies: one gives the sign, and the other the rest.
  return reinterpret(bf16.with_lanes(2), pair.bits * pair.either(0x1040, 0x104) & word(0x81C081C0));
}

/// A cast would go through `f32`. Only the least and the greatest code are more than an exponent:
/// one is subnormal, and the other's infinity has to become a NaN.
Expr twice_as_bf16(const Expr& e8m0_scale) {
  const Expr bits = max(cast(u32, reinterpret(u8, e8m0_scale)) * word(0x800080), word(0x400040));
  const Expr pair = reinterpret(bf16.with_lanes(2), bits);
  return fma(pair, cast(bf16, 0.0), pair);
}

/// Up to 255, the bits of a `bf16` are its value in units of 2^-133. One `fma` makes that 2^-7, and
/// subtracts the zero.
Expr widen_to_bf16(const Pair& pair, const Expr& zero, const Expr& scale) {
  constexpr Type kPacked = bf16.with_lanes(2);
  const Expr up = reinterpret(kPacked, pair.either(0x7E807E80, 0x7C807C80));  // 2^126 or 2^122.
  return fma(reinterpret(kPacked, pair.bits), up, cast(bf16, zero * -0x1p-7)) *
         cast(bf16, cast(f32, scale) * 0x1p7);
}

/// In the lowest bits of 1024, a code adds itself to it.
Expr widen_to_f16(const Pair& pair, const Expr& zero, const Expr& scale) {
  constexpr Type kPacked = f16.with_lanes(2);
  const Expr down = reinterpret(kPacked, pair.either(0x3C003C00, 0x2C002C00));  // 1 or 1 / 16.
  const Expr offset = cast(f16, select(pair.is_odd, -64.0, -1024.0) - zero);
  return fma(reinterpret(kPacked, pair.bits | word(0x64006400)), down, offset) * cast(f16, scale);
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

double Woven::gain() const {
  // Ternary codes stay in the top bits of their bytes. Any `e4m3` times 2^118 is still a `bf16`.
  return format == Format::Ternary ? 64 : (format == Format::Nvfp4 ? 0x1p-8 : 1);
}

Expr Woven::value(Type operand, const Source& source, const Expr& k) const {
  const Expr field = source.word >> cast(u32, shift_of(k));
  if (format == Format::Ternary) return reinterpret(i32, field << word(30)) >> 30 << 6;
  if (format != Format::Int4)
    return cast(f32, reinterpret(e2m1, cast(Type{Type::UInt, 4}, field))) *
           (cast(f32, source.scale) * gain());
  const Expr steps = cast(f32, cast(i32, field & word(15)) - (cast(i32, source.zero) + flipped()));
  const Expr scale = cast(f32, cast(operand, source.scale));
  return operand == bf16 ? product_in_bf16(steps, scale) : cast(f32, cast(operand, steps * scale));
}

Expr Woven::widen(Type operand, const Source& source, const Expr& k) const {
  const Expr place = register_of(k);
  if (format == Format::Ternary)
    return reinterpret(i8.with_lanes(4),
                       source.word << cast(u32, 6 - 2 * place) & word(0xC0C0C0C0));
  const Pair pair(source.word, place);
  if (format == Format::Mxfp4)
    return widen_e2m1(pair) * cast(bf16, kRebias) * twice_as_bf16(source.scale);
  if (format == Format::Nvfp4)
    return widen_e2m1(pair) * cast(bf16, cast(f32, source.scale) * (kRebias * gain()));
  const Expr zero = cast(f32, source.zero) + flipped();
  return (operand == f16 ? widen_to_f16 : widen_to_bf16)(pair, zero, source.scale);
}

Kernel WeaveRecipe::build() const {
  constexpr int kPerBlock = 256;
  KernelBuilder kernel("weave");
  const Expr rows = kernel.dynamic("rows");
  const Expr count = kernel.dynamic("count");
  const Tensor bytes = kernel.input("bytes", u8, {rows, kernel.dynamic("length")});
  const Tensor words = kernel.input("words", u32, {rows, count});
  for (const Expr& row : grid({rows}, {.threads = kPerBlock})) {
    for (const Expr& pass : serial(ceil_div(count, kPerBlock))) {
      for (const Expr& i : parallel(kPerBlock)) {
        const Expr at = pass * kPerBlock + i;
        Expr all = word(0);
        for (int field = 0; field < woven.per_word(); ++field) {
          const Expr k = woven.column_of(at, field);
          const Expr code = cast(i32, bytes(row, k / (8 / bits))) >> k % (8 / bits) * bits;
          const Expr stored = (code & ((1 << woven.bits()) - 1)) ^ woven.flipped();
          all = all | cast(u32, stored) << word(int64_t{field} * woven.bits());
        }
        words(row, at) = all;
      }
    }
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
