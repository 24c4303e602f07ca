#include "ops/product/reference.h"

#include <cmath>
#include <numbers>

#include "ops/product/product.h"
#include "ops/quantize/reference.h"

namespace tilewright::ops {
namespace {

using Element = std::function<double(int64_t, int64_t)>;

double activate(std::string_view name, double x) {
  if (name == "relu") return std::max(x, 0.0);
  if (name == "silu") return x / (1 + std::exp(-x));
  if (name == "gelu") return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  if (name != "gelu_tanh") return x;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

/// What a sum of `count` products may lose, given the sum of their magnitudes and of their squares.
double slack_of_sum(Type multiplied, double count, double magnitudes, double squares) {
  // Hopper cuts each of a group's terms 13 bits below the largest, or below the running sum.
  if (multiplied == e4m3) return 3 * std::sqrt(squares * kScaleGroup) * 0x1p-13;
  // Its roundings cancel in part, whereas the tensor cores cut their sums towards zero.
  if (multiplied == f32) return std::sqrt(squares) * 0x1p-21 * (2 + std::sqrt(count));
  const double of_operands = multiplied == tf32 ? std::sqrt(squares) * 0x1p-7 : 0;
  return magnitudes * 0x1p-23 * (4 + std::sqrt(count)) + of_operands;
}

/// `b` is N x K. `like` has the shape of `a`.
Reference product(const Matrix& like, const Element& a, const Element& b, int64_t columns,
                  Type multiplied, const Epilogue& epilogue) {
  const auto element = [=, depth = like.columns(), bias = epilogue.bias,
                        activation = std::string(epilogue.activation)](int64_t i, int64_t j) {
    double sum = 0;
    double magnitudes = 0;
    double squares = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const double term = a(i, k) * b(j, k);
      sum += term;
      magnitudes += std::abs(term);
      squares += term * term;
    }
    if (bias) sum += bias->at(bias->rows() > 1 ? i : 0, j);
    constexpr double kSteepest = 1.13;  // Of the activations.
    const double slack = slack_of_sum(multiplied, static_cast<double>(depth), magnitudes, squares);
    return Expected{activate(activation, sum), kSteepest * slack + std::abs(sum) * 0x1p-21};
  };
  return {{{epilogue.out, like.with_columns(columns), element}},
          2 * like.elements() * static_cast<double>(columns),
          multiplied};
}

/// Each row has scales of its own, or else each 128 rows.
Element decoded(const Matrix& codes, const Matrix& scales) {
  return [=, rows = scales.rows() == codes.rows() ? 1 : kScaleGroup](int64_t i, int64_t k) {
    return codes.at(i, k) * scales.at(i / rows, k / kScaleGroup);
  };
}

}  // namespace

Reference matmul_reference(const Matrix& a, const Matrix& b, bool transpose_b, bool allow_tf32,
                           const Epilogue& epilogue) {
  const Element transposed = [at = b.at](int64_t j, int64_t k) { return at(k, j); };
  return product(a, a.at, transpose_b ? b.at : transposed, transpose_b ? b.rows() : b.columns(),
                 a.type == f32 && allow_tf32 ? tf32 : a.type, epilogue);
}

Reference prepare_weight_reference(const Matrix& weight, const MaybeMatrix& scales) {
  Reference reference = scales ? Reference{{without_slack(weight), without_slack(*scales)}}
                               : quantize_reference(without_slack(weight),
                                                    {{.group_rows = kScaleGroup}, kWeightFloor});
  reference.outcomes[1].type = f32;
  reference.workspace_bytes = reference.outcomes[1].bytes();
  return reference;
}

Reference linear_reference(const Matrix& x, const MaybeMatrix& x_scales, const Matrix& weight,
                           const Matrix& weight_scales, double amax_floor,
                           const Epilogue& epilogue) {
  const Element b = decoded(weight, weight_scales);
  if (x_scales) return product(x, decoded(x, *x_scales), b, weight.rows(), e4m3, epilogue);
  const std::vector<Outcome> parts =
      quantize_reference(without_slack(x), {Scheme(), Scheme().least_amax(amax_floor)}).outcomes;
  Reference reference =
      product(x, decoded(exactly(parts[0]), exactly(parts[1])), b, weight.rows(), e4m3, epilogue);
  reference.workspace_bytes = parts[0].bytes() + parts[1].bytes();
  return reference;
}

}  // namespace tilewright::ops
