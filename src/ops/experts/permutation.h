// Bringing tokens to their experts, and the results back.
#pragma once

#include "ops/call.h"

namespace tilewright::ops {

/// A token has `k` *slots*, each of which may name an expert.
struct Permutation {
  Strided places;     ///< For each token and slot, its row or -1.
  Strided counts;     ///< Of each expert's rows.
  Strided live_rows;  ///< Their sum.

  /// Fills them, for as many experts from `first_expert` on as there are counts.
  void sort(Call& call, const Strided& experts, int64_t first_expert) const;
  /// Copies each token's row of `x`, which may be absent or have any strides, to its places.
  void spread(Call& call, const Strided& x, const Strided& to) const;
  Strided spread(Call& call, const Strided& x) const;
  /// `weights` and `add` may be absent.
  void combine(Call& call, const Strided& rows, const Strided& weights, const Strided& add,
               const Strided& to) const;
};

/// Checks a tensor with a row of slots for each row of `x`.
Strided read_slots(Call& call, std::string_view name, const TensorView& slots, const TensorView& x);
void check_expert_range(const Checker& call, int64_t first_expert, int64_t count);
/// Checks a tensor of floats that may be absent.
Strided read_like(Call& call, std::string_view name, const MaybeTensor& tensor, const Shape& shape);

}  // namespace tilewright::ops
