// What each variant of CPU has.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace tilewright {

struct Cpu {
  /// Within a family, each has all that those before it have.
  enum Variant : uint8_t { Scalar, Avx2, Avx512, Avx512Vnni, Avx512Bf16, Neon, NeonDot, Wasm };
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"scalar", "avx2", "avx512", "avx512_vnni", "avx512_bf16", "neon", "neon_dot", "wasm"});

  Variant variant = Scalar;

  std::string_view name() const { return kNames[variant]; }
  bool is_x86() const { return variant >= Avx2 && variant <= Avx512Bf16; }
  bool is_arm() const { return variant == Neon || variant == NeonDot; }
  bool has(Variant other) const {
    const Cpu lesser{other};
    return other == Scalar ||
           (variant >= other && is_arm() == lesser.is_arm() && is_x86() == lesser.is_x86());
  }

  /// Of 32 bits each, in a vector register.
  int lanes() const {
    if (is_x86()) return has(Avx512) ? 16 : 8;
    return variant == Scalar ? 1 : 4;
  }
  int vector_registers() const { return has(Avx512) || is_arm() ? 32 : 16; }
};

}  // namespace tilewright
