// The products in `double`.
#pragma once

#include <string_view>

#include "ops/reference.h"

namespace tilewright::ops {

struct Epilogue {
  MaybeMatrix bias;
  std::string_view activation;
  Type out;
};

Reference matmul_reference(const Matrix& a, const Matrix& b, bool transpose_b, bool allow_tf32,
                           const Epilogue& epilogue);
Reference prepare_weight_reference(const Matrix& weight, const MaybeMatrix& scales);
/// It multiplies the decoded codes, so quantising costs it no slack.
Reference linear_reference(const Matrix& x, const MaybeMatrix& x_scales, const Matrix& weight,
                           const Matrix& weight_scales, double amax_floor,
                           const Epilogue& epilogue);

}  // namespace tilewright::ops
