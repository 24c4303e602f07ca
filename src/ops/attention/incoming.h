// What a backward pass is told of the forward pass's results, whichever keys a query saw.
#pragma once

#include "ops/call.h"

namespace tilewright::ops {

class Incoming {
 public:
  Incoming(Call& call, const TensorView& q, int value_dim, const TensorView& d_out,
           const TensorView& out, const TensorView& lse, const MaybeTensor& d_lse);

  /// For each query and head, as batch x heads x rows: the logarithm in base 2 of what its weights
  /// were divided by, and the *mean* of the weights' gradients. Also gives the sinks' gradient.
  std::pair<Strided, Strided> facts(Call& call, const Strided& sinks, const Array& d_sinks) const;

  Strided d_out;  ///< Batch x rows x heads x columns.

 private:
  Strided out_, lse_, d_lse_;
};

/// One of those facts, for a tensor of batch x rows x heads.
Tensor declare_facts(KernelBuilder& kernel, const std::string& name, const std::vector<Expr>& like);

}  // namespace tilewright::ops
