// The engrams in `double`.
#pragma once

#include "ops/reference.h"
#include "tilewright/ops.h"

namespace tilewright::ops {

struct KnownGate {
  Matrix x, k, v, x_weight, k_weight;
  EngramGateOptions options;
};

Reference gate_reference(const KnownGate& gate);
Reference gate_backward_reference(const KnownGate& gate, const Matrix& dy);

struct KnownConv {
  Matrix x, gate_weight, value_weight, taps;
  EngramConvOptions options;
};

Reference conv_reference(const KnownConv& conv, const Matrix& k, const Matrix& v);
Reference conv_backward_reference(const KnownConv& conv, const Matrix& k, const Matrix& v,
                                  const Matrix& dy);
Reference decode_reference(const KnownConv& conv, const Matrix& embedding, const Matrix& state,
                           const Matrix& k_projection, const Matrix& v_projection);

}  // namespace tilewright::ops
