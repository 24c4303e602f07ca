// Codes of 4 or 2 bits, in the order in which a kernel widens them for the tensor cores.
//
// Four threads share each row of an operand that is in registers. So a *run* of 16 bytes has a word
// for each, and a word has the codes of four registers, each code in the lane where it will end up.
// Of int4, thread 1 gets these, from the lowest bits on: 2, 10, 18, 26, 3, 11, 19, 27. The bits of
// an `e2m1` are scattered, so that a rotation of the word puts them where a `bf16` has them.
//
// The scales of `e2m1` are stored so that one integer multiply-add makes each a `bf16` factor:
// - MXFP4's are at most 2. A row with larger ones is divided by an outer scale of its own.
// - NVFP4's are bytes `8 e + f`, for `(1 + f / 8) * 2^(e - 6)`; 127 is a NaN. A scale that was zero
//   or negative has passed that on to its codes.
#pragma once

#include "ops/formats/format.h"

namespace tilewright::ops {

struct Woven {
  Format format;
  Type scale = f32;
  int group = 0;  ///< The columns that share a scale, if there are any.

  /// Rows are padded with zeros to a multiple of so many words, and rows of scales to so many.
  static constexpr int kPadding = 16;

  static bool suits(Format format) { return traits(format).code.bits < 8; }
  int bits() const { return traits(format).code.bits; }
  int per_word() const { return 32 / bits(); }
  /// The columns in `kPadding` words.
  int stretch() const { return kPadding * per_word(); }
  /// Of a register.
  int lanes() const { return 8 / bits(); }
  int64_t words(int64_t columns) const;
  bool has_zeros() const { return format == Format::Int4; }
  /// What a checkpoint's scales of that type are stored as.
  Type stored(Type given) const { return format == Format::Nvfp4 ? i8 : given; }
  /// The widened values are too large by this factor, which is cheaper to remove from their sum.
  double gain() const;
  /// What is stored is the code, exclusive-or this. Integers then count up from their least.
  int flipped() const { return format == Format::Int4 ? 8 : 0; }

  // Where column `k` is.
  template <class Index>
  Index word_of(const Index& k) const {
    return k / (4 * per_word()) * 4 + k / lanes() % 4;
  }
  template <class Index>
  Index register_of(const Index& k) const {
    return k / (4 * lanes()) % 4;
  }
  /// Where in its word a bit of that code is.
  int position_of(int64_t k, int bit) const;
  /// The column of one of a word's codes.
  template <class Index>
  Index column_of(const Index& word, int field) const {
    return word / 4 * (4 * per_word()) + word % 4 * lanes() + field % 4 * 4 * lanes() + field / 4;
  }

  /// A column's word, and its group's numbers where the format has them.
  struct Source {
    Expr word, scale, zero;
  };
  /// The number that a stored scale stands for.
  Expr scale_of(const Expr& stored) const;
  /// The value that column `k` has in the type that is multiplied, as an `f32` or an `i32`. The
  /// source has the `scale_of` its group.
  Expr value(Type operand, const Source& source, const Expr& k) const;
  /// Those of the `lanes` columns from `k` on, packed in that type, from the scale as it is stored.
  /// It is quicker on a GPU.
  Expr widen(Type operand, const Source& source, const Expr& k) const;

  bool operator==(const Woven&) const = default;
};

/// Takes bytes that hold codes of `bits` bits each, and the words. For `e2m1` it also takes the
/// given scales with their strides, MXFP4's outer scales, and a row for the stored scales of each
/// row.
struct WeaveRecipe {
  Woven woven;
  int bits;

  Kernel build() const;
  bool operator==(const WeaveRecipe&) const = default;
};

}  // namespace tilewright::ops
