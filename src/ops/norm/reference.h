// The norms in `double`. Layer norm is the one that is centred.
#pragma once

#include "ops/reference.h"

namespace tilewright::ops {

Reference norm_reference(bool is_centred, const Matrix& x, const MaybeMatrix& weight,
                         const MaybeMatrix& bias, double eps);
Reference norm_backward_reference(bool is_centred, const Matrix& dy, const Matrix& x,
                                  const MaybeMatrix& weight, double eps);

}  // namespace tilewright::ops
