// The lightning indexer's kernels, and the parameters that they share.
#pragma once

#include "ops/selection/bounds.h"

namespace tilewright::ops {

/// What a kernel is compiled for.
struct IndexForm {
  Type q, k, weight;
  int heads = 0, dim = 0;
  bool scales_queries = false, scales_keys = false;
  Bounds::Types bounds;
  int page = 0;  ///< Its keys, or 0 if there are no pages.
  Type page_number;

  bool operator==(const IndexForm&) const = default;
};

/// Keys lie in *slabs*, each of which is a sequence or a page.
class PageTable {
 public:
  PageTable(KernelBuilder& kernel, int page, Type number, Expr keys);

  /// Whatever the table holds, it is an `i32`, and out of range only if the number is.
  Expr slab(const Expr& sequence, const Expr& key) const;
  Expr row(const Expr& key) const { return page_ > 0 ? key % page_ : key; }

 private:
  int page_;
  Expr keys_;  ///< Of a sequence.
  Tensor numbers_;
};

/// In the order of the parameters. A *query* is numbered through all the sequences.
struct IndexOperands {
  IndexOperands(KernelBuilder& kernel, const IndexForm& form);

  /// With the query's scale. Zero for a head that does not exist.
  Expr weight(const Expr& query, const Expr& head) const;
  Expr start(const Expr& query) const { return bounds.start(query, keys); }
  Expr end(const Expr& query) const { return bounds.end(query, keys); }

  /// Unless there is no such score. `row` is a query's place in its sequence.
  void write(const Expr& sequence, const Expr& row, const Expr& key, const Expr& score) const;

  const IndexForm& form;
  Expr sequences, length, keys;  ///< The last two count the queries and the keys of a sequence.
  Expr queries;
  Tensor q, q_scales, weights, k, k_scales;
  Bounds bounds;
  PageTable pages;
  Tensor scores;  ///< Flat, like the page table, so that no number of keys needs a variant.
};

/// Twice the `relu`. It keeps a NaN, and a GPU adds at twice the rate at which it takes a maximum.
inline Expr twice_relu(const Expr& x) { return x + abs(x); }

/// A block takes a tile of the scores. The rows of its products are so many queries of one head, or
/// else so many heads of one query.
struct PlainIndexRecipe {
  IndexForm form;
  int rows, keys;
  bool rows_are_heads;

  int queries() const { return rows_are_heads ? 1 : rows; }

  Kernel build() const;
  bool operator==(const PlainIndexRecipe&) const = default;
};

/// Hopper's kernel. A block takes a few queries, and one *split* of their keys. The number of
/// splits is one more parameter.
struct RingIndexRecipe {
  static constexpr int kKeys = 64;  ///< In a step.
  static constexpr int kLongestRun = 64;

  IndexForm form;
  int warpgroups;
  int team;  ///< How many neighbouring lanes share a query's heads: 1, 2 or 4.

  /// For sequences of so many queries. Nothing if the form does not suit the kernel.
  static std::optional<RingIndexRecipe> choose(const IndexForm& form, int64_t length);

  int queries() const { return warpgroups * 4 / team; }  ///< Of a block.
  int run() const;                                       ///< The heads of a lane.
  int width() const;                                     ///< The columns of the tiles.
  int stages() const;
  int resident_blocks() const;  ///< On a multiprocessor.

  Kernel build() const;
  bool operator==(const RingIndexRecipe&) const = default;
};

/// Makes dense `bf16` rows of pairs of `e2m1` with a scale for each 32. It takes the codes and the
/// scales by slabs, the page table, and the result by sequences.
struct WidenRecipe {
  static constexpr int kGroup = 32;

  int dim, page;
  Type page_number;

  Kernel build() const;
  bool operator==(const WidenRecipe&) const = default;
};

}  // namespace tilewright::ops
