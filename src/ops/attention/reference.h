// Attention and its gradients, in `double`.
#pragma once

#include "ops/attention/exact.h"
#include "tilewright/ops.h"

namespace tilewright::ops {

struct KnownAttention {
  Matrix q, k, v;
  AttentionOptions options;  ///< Its tensors are passed over, for those below.
  MaybeMatrix sinks, query_starts, key_starts, key_lengths, page_table;
  MaybeMatrix q_descale, k_descale, v_descale;
};

Reference attention_reference(const KnownAttention& given);

Reference attention_backward_reference(const KnownAttention& given, const KnownBackward& more);

}  // namespace tilewright::ops
