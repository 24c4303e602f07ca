// What all the kernels of attention are compiled for, and are given.
#pragma once

#include "ops/index_table.h"
#include "ops/parameters.h"

namespace tilewright::ops {

/// Of sequences and of windows, so that sums of a few fit 32 bits.
inline constexpr int64_t kLongestSequence = 1 << 28;
/// For Hopper's kernel and the backward pass. The plain kernel takes twice that.
inline constexpr int kWidestHead = 256;

struct AttentionForm {
  Type q, kv;
  int dim = 0, value_dim = 0;
  int page = 0;  ///< The keys in one, if there are pages.
  bool packs_queries = false, packs_keys = false, has_lengths = false;
  bool has_idle_queries = false;  ///< That see no key. Only a backward pass is told.
  bool is_capped = false;
  std::optional<Type> sinks;

  /// Whether a tile may reach rows that are not in use, and so might hold anything.
  bool is_ragged() const { return packs_queries || has_lengths || has_idle_queries; }
  bool operator==(const AttentionForm&) const = default;
};

/// The rows of one sequence, in a tensor of batch x rows x heads x columns.
struct Span {
  Expr batch, first, count;
};

struct Sequence {
  Expr number;
  Span queries, keys;

  /// The key that the first query stands at. The last stands at the last.
  Expr diagonal() const { return keys.count - queries.count; }
};

/// A tile of a sequence's queries or keys, for one head.
struct Assignment {
  Sequence sequence;
  Expr head, tile;
};

/// Sequences that lie back to back. The rows before the first count as sequence -1, and those after
/// the last as one more.
class Packing {
 public:
  Packing(Tensor starts, Expr sequences, Expr rows)
      : starts_(std::move(starts)), sequences_(std::move(sequences)), rows_(std::move(rows)) {}

  Span span(const Expr& sequence) const;
  /// The sequence and the tile of it that a slot stands for, if each row counts `fold` times. Every
  /// sequence has a slot to spare, so that no sum over the earlier ones is needed.
  std::pair<Expr, Expr> locate(const Expr& slot, int height, int fold) const;
  static int64_t slots(int64_t sequences, int64_t rows, int height) {
    return rows / height + sequences + 2;
  }

 private:
  Expr start(const Expr& sequence) const;

  Tensor starts_;
  Expr sequences_, rows_;
};

/// A launch's work is a grid of *lines*, each one head of a sequence or of a whole packed tensor,
/// by their tiles. A section of lines is taken at a time, so that its keys stay in the L2 cache.
class AttentionOperands {
 public:
  enum Side : uint8_t { Queries, Keys };

  AttentionOperands(KernelBuilder& kernel, const AttentionForm& form);

  Expr items() const { return lines_ * tiles_; }
  /// Within a section, the tiles that a causal mask leaves most to do come first. A tile has
  /// `height` rows, `fold` heads count as one, and `copies` items share each tile.
  std::pair<Assignment, Expr> assign(const Expr& item, Side side, int height, int fold = 1,
                                     const Expr& copies = 1) const;

  /// All that a sequence has, whatever its length.
  Span room_for_keys(const Expr& sequence) const;

  /// What takes the place of a product of a query and a key, and what that is multiplied by to give
  /// a logit in base 2. `gain` is the scale times the descales.
  Expr squashed(const Expr& product, const Expr& gain) const;
  Expr slope(const Expr& gain) const;
  /// In base 2.
  Expr sink(const Expr& head) const;

  /// Fills a tile with a span's rows from `row` on. What the tensor lacks is zero, and in a ragged
  /// form so are the rows that are not `used`.
  void load(const Tensor& from, const Span& span, const Expr& head, const Expr& row,
            const Slice& used, const Tile& to) const;
  /// Leaves out what lies beyond the span.
  void store(const Tile& from, const Tensor& to, const Span& span, const Expr& head,
             const Expr& row) const;

  AttentionForm form;
  Tensor q, k, v;
  Expr sequences;
  IndexTable page_table;
  Expr behind, ahead;  ///< A query that stands at key `p` sees from `p - behind` to `p + ahead`.
  Expr scale, cap;
  Expr group;  ///< The heads of `q` for each of `k`.

 private:
  Sequence sequence(const Expr& number) const;

  Packing packed_queries_, packed_keys_;
  Tensor key_lengths_;
  MaybeVector sinks_;
  Expr lines_, tiles_, section_;
};

/// Batch x rows x heads x `columns`, with any strides but the last.
Tensor declare_heads(KernelBuilder& kernel, const std::string& name, Type type,
                     const std::vector<Expr>& like, int columns);

}  // namespace tilewright::ops
