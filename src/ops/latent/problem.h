// The arguments of latent attention, once they are checked.
#pragma once

#include "ops/latent/operands.h"
#include "ops/tensors.h"

namespace tilewright::ops {

/// What a `Cache` is given.
struct CacheMemory {
  int64_t pages = 0, rows = 0;
  Strided floats, codes, scales;
  int64_t by_page = 0, by_row = 0, by_group = 0;
};

/// How the rows of a list are divided among blocks.
struct Teams {
  int64_t bands, members, band_rows;
  int64_t count = 0;

  /// Each takes one line.
  static Teams of_tiles(int64_t lists, int64_t rows, int height);
};

/// What a launch writes.
struct LatentResults {
  Strided out, lse, parts, part_sums, plan;
};

class LatentProblem {
 public:
  LatentProblem(Call& call, const TensorView& q, int64_t value_dim, std::span<const Type> types,
                std::optional<double> scale, const MaybeTensor& sinks, bool is_causal);

  /// One of these says where the keys are.
  void use_sequences(const TensorView& kv, const LatentOptions& options);
  void use_indices(const TensorView& kv, const TensorView& indices, const MaybeTensor& lengths);
  void use_pools(const TensorView& cache, const TensorView& indices,
                 const SparseDecodeOptions& options);

  int64_t heads() const { return heads_; }
  /// The most that a line has.
  int64_t steps() const;
  /// Those that `LatentOperands` and `LatentSchedule` declare.
  std::vector<Operand> operands(const Teams& teams, const LatentResults& results) const;

  LatentForm form;
  int64_t lists = 0, rows = 0;
  Strided sinks;

 private:
  /// The keys of one cache.
  struct Source {
    CacheMemory memory;
    Strided indices, lengths;
    int64_t lists_per_length = 1;
  };

  /// Of a tensor that is pages x rows x columns, or has groups before the columns.
  CacheForm use_memory(Source& source, const std::string& name, const TensorView& given,
                       std::span<const Type> types, bool is_paged) const;
  void use_lists(Source& source, const std::string& prefix, const TensorView& indices,
                 const MaybeTensor& lengths);

  Call& call_;
  Type given_type_;
  int64_t batch_ = 0, queries_ = 0, heads_ = 0, groups_ = 1;
  double scale_ = 1;
  int64_t ahead_;
  CacheMemory q_;
  Source source_, extra_;
  Strided q_descale_, kv_descale_;
};

}  // namespace tilewright::ops
