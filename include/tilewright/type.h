// Element types.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tilewright {

/// A number format, and how many numbers are packed into one element.
struct Type {
  enum Kind : uint8_t { Bool, Int, UInt, Float, BFloat, TFloat, E4M3, E5M2, E8M0, E2M1 };

  Kind kind = Int;
  uint8_t bits = 32;  ///< Of one lane, as stored: a bool takes a byte.
  uint8_t lanes = 1;

  constexpr bool is_bool() const { return kind == Bool; }
  constexpr bool is_integer() const { return kind == Int || kind == UInt; }
  constexpr bool is_signed_integer() const { return kind == Int; }
  constexpr bool is_float() const { return kind >= Float; }
  constexpr int total_bits() const { return bits * lanes; }
  /// Rounded up, for the types narrower than a byte.
  constexpr int bytes() const { return (total_bits() + 7) / 8; }
  constexpr Type scalar() const { return {kind, bits, 1}; }
  constexpr Type with_lanes(int n) const { return {kind, bits, static_cast<uint8_t>(n)}; }

  /// As torch spells it: `float16`, `float8_e4m3fn`; `bfloat16x2` when packed.
  std::string name() const;
  static std::optional<Type> parse(std::string_view name);

  friend constexpr bool operator==(Type, Type) = default;
};

inline constexpr Type boolean{Type::Bool, 8};
inline constexpr Type i4{Type::Int, 4}, i8{Type::Int, 8}, i16{Type::Int, 16};
inline constexpr Type i32{Type::Int, 32}, i64{Type::Int, 64};
inline constexpr Type u8{Type::UInt, 8}, u16{Type::UInt, 16};
inline constexpr Type u32{Type::UInt, 32}, u64{Type::UInt, 64};
inline constexpr Type f16{Type::Float, 16}, f32{Type::Float, 32}, f64{Type::Float, 64};
inline constexpr Type bf16{Type::BFloat, 16};
/// Stored and computed as `f32`, except by `gemm`.
inline constexpr Type tf32{Type::TFloat, 32};
inline constexpr Type e4m3{Type::E4M3, 8}, e5m2{Type::E5M2, 8};
inline constexpr Type e8m0{Type::E8M0, 8}, e2m1{Type::E2M1, 4};

}  // namespace tilewright
