// GGUF's block formats. Each is a row of a table, and one function that decodes four values.
#pragma once

#include <map>

#include "ops/call.h"

namespace tilewright::ops {

/// The bytes of one block: whole words, and one *spare* field of 1 or 2 bytes before or after them.
class BlockBytes {
 public:
  using Words = std::function<Expr(int number)>;
  /// Gives a name to a value that a whole block uses, or leaves it as it is.
  using Keep = std::function<Expr(const Expr&)>;

  BlockBytes(int first_word, int words, Words word, Expr spare, Keep keep);

  // Each takes the offset of a byte in the block.
  Expr word(int offset) const { return word_((offset - first_word_) / 4); }
  Expr byte(int offset) const;
  /// An `f16`, as `f32`.
  Expr half(int offset) const;

 private:
  bool is_spare(int offset) const { return offset < first_word_ || offset >= end_of_words_; }

  int first_word_, end_of_words_;
  Words word_;
  Expr spare_;
  Keep keep_;
  mutable std::map<int, Expr> halves_;
};

/// Four neighbours, each `scale * (code - zero) - minimum`.
struct Decoded {
  Expr codes;  ///< An unsigned byte each.
  Expr scale;
  Expr minimum = {};
  int lift = 0;  ///< The bits by which the codes are left too high, to spare a shift.
};

struct BlockFormat {
  std::string_view name;
  int values, bytes;  ///< In a block.
  int first_word;     ///< The spare field's bytes, if it comes first.
  int run;            ///< Values that share their scale and minimum, and are summed as integers.
  int zero;           ///< It is 0 if there is a minimum.
  Decoded (*decode)(const BlockBytes& block, int first);
  /// If there is one, a single `f32` scales the whole weight, and this marks any invalid codes.
  Expr (*find_invalid)(const Expr& word) = nullptr;

  /// The activations that share a scale.
  int group() const { return std::max(run, 32); }
  int words() const { return bytes / 4; }
  int spare_bytes() const { return bytes % 4; }
  Type spare() const { return spare_bytes() == 1 ? u8 : f16; }
  bool has_outer_scale() const { return find_invalid != nullptr; }
};

/// Null unless the name starts as theirs do. Refuses an unknown one of those.
const BlockFormat* block_format(const Checker& call, std::string_view name);

}  // namespace tilewright::ops
