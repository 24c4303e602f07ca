// What all the kernels of latent attention are compiled for, and are given.
//
// A *list* is the keys that some rows of `q` share: a sequence's keys for all its queries and
// heads, or one query's indices for a group of heads. A *team* of blocks takes a *band* of those
// rows, a tile each, so that they read the same keys at about the same time. A list and a band make
// a *line* of work.
#pragma once

#include "ops/index_table.h"
#include "ops/latent/cache.h"

namespace tilewright::ops {

/// The keys by which work is counted and divided.
inline constexpr int kStep = 64;
inline constexpr int kWidestLatent = 1280;

struct LatentForm {
  CacheForm cache;
  std::optional<CacheForm> extra_cache;
  int value_dim = 0;
  bool is_sparse = false;
  bool has_lengths = false, has_extra_lengths = false;
  bool has_q_descale = false, has_kv_descale = false;
  std::optional<Type> sinks;
  bool is_split = false;  ///< Whether lines are divided among teams.

  Type type() const { return cache.floats; }
  int dim() const { return cache.format.dim; }
  int grain_of_q() const { return dim() % 8 == 0 ? 16 : 2; }
  bool operator==(const LatentForm&) const = default;
};

/// Its keys are numbered from 0, and those of the extra cache from the next whole step on.
struct Line {
  Expr list, row;           ///< The first of the band.
  Expr count, extra_count;  ///< The keys that any of its rows sees.
  /// Without pages: where its rows of the cache are, and how many of them an index may name.
  Expr batch, group, start, limit;
  Expr diagonal;  ///< Of a sequence: the last key that its first query sees.

  Expr first_extra() const { return ceil_div(count, kStep) * kStep; }
  /// At least one.
  Expr steps() const { return max(ceil_div(count, kStep) + ceil_div(extra_count, kStep), 1); }
  auto fields() {
    return std::array{&list, &row, &count, &extra_count, &batch, &group, &start, &limit, &diagonal};
  }
};

/// Where the results of a tile go: to `row` of the list, unless they are a partial result.
struct Destination {
  Expr list, row;
  Expr part;     ///< Negative if they are final.
  Expr in_band;  ///< The tile's first row there.
};

class LatentOperands {
 public:
  LatentOperands(KernelBuilder& kernel, const LatentForm& form);

  Line line(const Expr& number) const;
  /// What must be read to find a key: its index, or its page.
  Expr entry(const Line& line, const Expr& key) const;
  /// Does `action` with the cache that holds a step's keys.
  void with_cache(const Line& line, const Expr& key,
                  const std::function<void(const Cache&)>& action) const;
  Cache::Row locate(const Cache& from, const Line& line, const Expr& key, const Expr& entry) const;
  Cache::Row query(const Expr& list, const Expr& row) const;
  /// A sequence's row sees `(lead + row) / heads + 1` of the keys from this one on.
  Expr lead(const Line& line, const Expr& key) const;

  /// What turns a product of a query and a key into a logit in base 2.
  Expr slope() const;
  std::optional<Expr> sink(const Expr& list, const Expr& row) const;
  /// Does the one that fits the destination.
  void deliver(const Destination& to, const std::function<void()>& final,
               const std::function<void()>& partial) const;
  /// Stores what the weights of a tile's row `i` come to, which were 2^(logit - top).
  void record(const Destination& to, const Expr& i, const Expr& top, const Expr& sum) const;
  /// What its weighted values must be multiplied by.
  Expr factor(const Destination& to, const Expr& i, const Expr& top, const Expr& sum) const;

  LatentForm form;
  Expr lists, rows;  ///< The latter in a list.
  Tensor out, lse;
  Tensor parts, part_sums;  ///< Each row's sums are its top and its sum.
  Cache q, cache, extra_cache;
  Expr heads, queries, groups;
  Expr scale;
  Expr bands, band_rows;

 private:
  Expr kv_descale() const;

  /// How far beyond its own position a query sees.
  Expr ahead_;
  IndexTable indices_, extra_indices_;  ///< The former may be a page table.
  Tensor lengths_, extra_lengths_;
  Expr lists_per_length_, lists_per_extra_length_;
  Tensor q_descale_, kv_descale_;
  MaybeVector sinks_;
};

}  // namespace tilewright::ops
