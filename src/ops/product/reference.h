// The products in `double`.
#pragma once

#include <string_view>

#include "ops/formats/reference.h"

namespace tilewright::ops {

struct Epilogue {
  MaybeMatrix bias;
  std::string_view activation;
  Type out;
};

/// A weight, and what becomes of the activations that it is multiplied with.
class Multiplier {
 public:
  Multiplier(const KnownOperand& weight, Type floats, std::string_view x_format,
             std::optional<double> amax_floor);

  int64_t columns() const { return columns_; }
  int64_t depth() const { return depth_; }
  Type multiplied() const { return multiplied_; }
  /// The values that are multiplied, so quantising costs no slack. `bytes` grows by what it takes.
  Entries left(const KnownOperand& x, double& bytes) const;
  /// Any thread may ask.
  double right(int64_t expert, int64_t column, int64_t k) const {
    return right_(expert * columns_ + column, k);
  }
  Expected sum(const std::function<double(int64_t k)>& row, int64_t expert, int64_t column) const;
  /// Whether a quantiser of `quantize` codes the activations.
  bool has_request() const { return coding_ && coding_->request(depth_); }

 private:
  int64_t columns_, depth_;
  Type multiplied_;
  std::optional<Coding> coding_;
  bool is_asked_;
  Entries right_;
};

/// `like` has the rows of the result.
Reference product_reference(const Matrix& like, int64_t columns, int64_t depth, Type multiplied,
                            const Epilogue& epilogue,
                            const std::function<Expected(int64_t, int64_t)>& sum_at);
/// With `pairs`, the operands are bytes of two `i4`.
Reference matmul_reference(const Matrix& a, const Matrix& b, bool transpose_b, bool allow_tf32,
                           bool pairs, const Epilogue& epilogue);
Reference linear_reference(const KnownOperand& x, const Multiplier& by, const Epilogue& epilogue);
/// Of `f32` rows and a weight of narrower floats.
Reference rounding_linear_reference(const Matrix& x, const Matrix& weight,
                                    const Epilogue& epilogue);
Reference grouped_reference(const KnownOperand& x, const Multiplier& by, int64_t experts,
                            const MaybeMatrix& counts, const MaybeMatrix& row_experts, Type out);

}  // namespace tilewright::ops
