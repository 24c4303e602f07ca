// Routing and the layer of experts, in `double`.
#pragma once

#include "ops/product/reference.h"
#include "tilewright/ops.h"

namespace tilewright::ops {

/// The tensors among the options are passed over. A token whose choice rests on the last bits of
/// its scores may get any.
Reference route_reference(const Matrix& logits, int64_t k, const RouteOptions& options,
                          const MaybeMatrix& bias, const MaybeMatrix& mask,
                          const MaybeMatrix& experts);
Reference permute_reference(const Matrix& x, const Matrix& experts, int64_t count,
                            int64_t first_expert);
Reference combine_reference(const Matrix& rows, const Matrix& places, const MaybeMatrix& weights,
                            const MaybeMatrix& add);

struct KnownTokens {
  Matrix x, weights, experts;
  MaybeMatrix add;
};

Reference moe_reference(const KnownTokens& tokens, const KnownOperand& gate_up,
                        const KnownOperand& down, const MoeOptions& options);

}  // namespace tilewright::ops
