// The arithmetic of a tensor core, bit for bit.
//
// One output of one instruction is not a chain of fused multiply-adds. The products are exact, and
// carry the sum of their operands' exponents. With e the largest exponent among the non-zero
// products and the accumulator, every term is cut toward zero to a multiple of 2^(e - F). The terms
// are added exactly, and the sum is cut toward zero (or, for f16, rounded to nearest even).
#pragma once

#include <array>
#include <cstdint>

#include "tilewright/type.h"

namespace tilewright::sim {

/// The element types of `d += a * b`.
struct MmaTypes {
  Type a, b, d;
};

/// Multiplies 16 rows of A, 32 bytes deep, by one column of B at a time.
class TensorCore {
 public:
  static constexpr int kRows = 16;
  static constexpr int kMaxDepth = 64;

  enum class Unit { AmpereMma, HopperMma, Wgmma };

  /// A row of A or a column of B: the elements along K, packed from the lowest bits up.
  using Line = std::array<uint32_t, 8>;
  /// A column of the accumulator, one element in the low bits of each word.
  using Column = std::array<uint32_t, kRows>;

  TensorCore(Unit unit, MmaTypes types, const std::array<Line, kRows>& a);

  void accumulate(const Line& b, Column& d) const;

 private:
  /// Elements as numbers. An exponent is far below all others for zero, far above if not finite.
  struct Factors {
    std::array<float, kMaxDepth> value, exponent;
  };

  static void unpack(Type type, const Line& line, Factors& out);
  void add_integers(const Factors& b, Column& d) const;
  void add_floats(const Factors& b, int begin, int end, Column& d) const;
  double exact_sum(const Factors& b, int begin, int end, int row, float c, float top) const;
  uint32_t finish(double sum) const;

  MmaTypes types_;
  int depth_;
  int passes_ = 1;         ///< Successive parts of K, each summed and rounded by itself.
  int aligned_bits_ = 25;  ///< F
  int result_bits_ = 23;   ///< Fraction bits that an f32 result keeps.
  bool emulated_ = false;  ///< The accumulator joins by an ordinary addition, at the end.
  alignas(16) float a_value_[kMaxDepth][kRows];
  alignas(16) float a_exponent_[kMaxDepth][kRows];
};

}  // namespace tilewright::sim
