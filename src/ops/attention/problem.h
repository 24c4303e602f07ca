// The arguments that attention's two passes share, once they are checked.
#pragma once

#include "ops/attention/operands.h"
#include "ops/tensors.h"

namespace tilewright::ops {

/// How a launch's work is numbered, as `AttentionOperands` describes.
struct Lines {
  int64_t count, tiles, section;

  int64_t items() const { return count * tiles; }
};

class AttentionProblem {
 public:
  AttentionProblem(Call& call, const TensorView& q, const TensorView& k, const TensorView& v,
                   const AttentionOptions& options, std::span<const Type> types, int widest);

  int64_t heads() const { return q.shape[2]; }
  int64_t key_heads() const { return k.shape[2]; }
  int64_t group() const { return heads() / key_heads(); }
  /// In a sequence: the mean for packed rows, and the room in a cache.
  int64_t queries() const;
  int64_t keys() const;
  /// The most keys that so many neighbouring queries see.
  int64_t reach(int64_t queries) const { return std::min(keys(), behind_ + ahead_ + queries); }
  /// Whether the first queries stand so far before the keys that they see none.
  bool has_idle_queries() const { return queries() - keys() > ahead_; }

  Lines lines(AttentionOperands::Side side, int height, int fold = 1) const;
  /// Those that `AttentionOperands` declares, and then `more`.
  std::vector<Operand> operands(const Lines& lines, std::initializer_list<Operand> more) const;

  AttentionForm form;
  Strided q, k, v, sinks;
  int64_t sequences = 0;

 private:
  void find_sequences(Call& call, const AttentionOptions& options);

  Strided page_table_, query_starts_, key_starts_, key_lengths_;
  int64_t behind_ = kLongestSequence, ahead_ = kLongestSequence;
  double scale_ = 1, cap_ = 1;
};

double checked_scale(const Call& call, std::optional<double> given, int64_t dim);

}  // namespace tilewright::ops
