// The kernels of attention's forward pass.
//
// A *job* is a tile of queries and a run of keys, which it takes in steps. For few queries, a tile
// *folds* the heads that share their keys into its rows, and the keys may be split among several
// jobs, whose results another kernel merges.
#pragma once

#include "ops/attention/operands.h"

namespace tilewright::ops {

inline constexpr int kMostSplits = 128;

struct ForwardForm : AttentionForm {
  Type out;
  std::array<bool, 3> has_descales{};  ///< For `q`, `k` and `v`.
  int fold = 1;
  bool is_split = false;

  bool operator==(const ForwardForm&) const = default;
};

struct AttentionJob {
  Span queries;
  Expr head, row;  ///< The first of the tile, in which a query has `fold` rows.
  Expr split;
  Expr diagonal;
  Expr origin, end;  ///< Of its keys.
  Expr gain, value_gain;

  auto fields() {
    return std::array{&queries.batch, &queries.first, &queries.count, &head, &row,       &split,
                      &diagonal,      &origin,        &end,           &gain, &value_gain};
  }
};

/// Where a job's keys are.
struct KeySource {
  Span span;
  Expr head;
};

class ForwardOperands : public AttentionOperands {
 public:
  ForwardOperands(KernelBuilder& kernel, const ForwardForm& form);

  /// Its keys start on a multiple of `alignment`.
  std::pair<AttentionJob, KeySource> job(const Expr& item, int rows, int keys,
                                         int alignment = 1) const;
  Expr has_row(const AttentionJob& job, const Expr& i) const {
    return job.row + i < job.queries.count * fold_;
  }
  /// The key at which a row of the tile stands. Those past the last query stand with that.
  Expr position(const AttentionJob& job, const Expr& i) const {
    return min((job.row + i) / fold_, job.queries.count - 1) + job.diagonal;
  }
  /// The keys that a row sees.
  Expr first_key(const AttentionJob& job, const Expr& i) const { return position(job, i) - behind; }
  Expr end_of_keys(const AttentionJob& job, const Expr& i) const {
    return min(position(job, i) + ahead + 1, job.end);
  }
  /// Zero for a row or a column that `q` lacks.
  Expr query(const AttentionJob& job, const Expr& i, const Expr& d) const;

  /// Each row's weights were 2^(logit - top), and add up to `sum`. The totals lie side by side.
  void write(const AttentionJob& job, const std::vector<Tile>& totals, const Tile& top,
             const Tile& sum, bool by_tma) const;

 private:
  Expr descale(size_t which, const Expr& sequence, const Expr& head) const;

  int fold_;
  bool is_split_;
  std::array<bool, 3> has_descales_;
  std::array<Scales, 3> descales_;
  Expr splits_;
  Tensor out_, sums_;  ///< With splits, a batch for each. A row's sums are then its top and sum.
};

/// For any target and any alignment.
struct PlainAttentionRecipe {
  ForwardForm form;
  int rows, keys, stages;

  Kernel build() const;
  bool operator==(const PlainAttentionRecipe&) const = default;
};

struct MergeRecipe {
  Type out;
  int value_dim;
  std::optional<Type> sinks;

  Kernel build() const;
  bool operator==(const MergeRecipe&) const = default;
};

}  // namespace tilewright::ops
