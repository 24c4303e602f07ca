#include "ops/product/reference.h"

#include <cmath>
#include <numbers>

#include "ops/product/left_side.h"
#include "support/formats.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

double activate(std::string_view name, double x) {
  if (name == "relu") return std::max(x, 0.0);
  if (name == "silu") return x / (1 + std::exp(-x));
  if (name == "gelu") return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  if (name != "gelu_tanh") return x;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

/// What a sum of `count` products may lose, given the sum of their magnitudes and of their squares.
double slack_of_sum(Type multiplied, double count, double magnitudes, double squares) {
  if (multiplied.is_integer()) return 0;
  // Hopper cuts each of a group's terms 13 bits below the largest, or below the running sum.
  if (multiplied == e4m3) return 3 * std::sqrt(squares * kScaleGroup) * 0x1p-13;
  // Its roundings cancel in part, whereas the tensor cores cut their sums towards zero.
  if (multiplied == f32) return std::sqrt(squares) * 0x1p-21 * (2 + std::sqrt(count));
  const double of_operands = multiplied == tf32 ? std::sqrt(squares) * 0x1p-7 : 0;
  return magnitudes * 0x1p-23 * (4 + std::sqrt(count)) + of_operands;
}

Expected sum_of(Type multiplied, int64_t count, const std::function<double(int64_t)>& term_at) {
  double sum = 0;
  double magnitudes = 0;
  double squares = 0;
  for (int64_t k = 0; k < count; ++k) {
    const double term = term_at(k);
    sum += term;
    magnitudes += std::abs(term);
    squares += term * term;
  }
  return {sum, slack_of_sum(multiplied, static_cast<double>(count), magnitudes, squares)};
}

}  // namespace

Reference product_reference(const Matrix& like, int64_t columns, int64_t depth, Type multiplied,
                            const Epilogue& epilogue,
                            const std::function<Expected(int64_t, int64_t)>& sum_at) {
  const auto element = [sum_at, bias = epilogue.bias, is_exact = epilogue.out.is_integer(),
                        activation = std::string(epilogue.activation)](int64_t i, int64_t j) {
    auto [sum, slack] = sum_at(i, j);
    if (is_exact) return Expected{sum, slack};
    slack += std::abs(sum) * 0x1p-22;
    if (bias) sum += bias->at(bias->rows() > 1 ? i : 0, j);
    constexpr double kSteepest = 1.13;  // Of the activations.
    return Expected{activate(activation, sum), kSteepest * slack + std::abs(sum) * 0x1p-22};
  };
  const Outcome result{epilogue.out, like.with_columns(columns), element};
  return {{result}, 2 * result.elements() * static_cast<double>(depth), multiplied};
}

Multiplier::Multiplier(const KnownOperand& weight, Type floats, std::string_view x_format,
                       std::optional<double> amax_floor)
    : columns_(rows_of_each(weight.values)),
      depth_(weight.values.columns()),
      is_asked_(!x_format.empty()),
      right_(weight.values.at) {
  Matrices outline{.values = {.type = weight.values.type}};
  std::optional<CodedModel> model;
  if (weight.scales) {
    model = weight_model(weight);
    const bool has_blocks = weight.scales->shape.size() == weight.values.shape.size() &&
                            weight.scales->columns() == pieces(model->columns, kScaleGroup);
    outline.format = weight.format.empty() && !has_blocks ? Format::Fp8Row : model->format;
    if (Woven::suits(model->format)) outline.woven = Woven{model->format, weight.scales->type};
    depth_ = model->columns;
  }
  const Multiplication work = Multiplication::with_weight(outline, floats, x_format);
  multiplied_ = work.product.operand;
  if (floats.bits > 8 || is_asked_)
    coding_ = coding_for(Checker("linear", Loc::unknown()), work, floats, x_format, amax_floor);
  if (!model) return;
  if (model->format == Format::Int4) {
    model->scale = [type = multiplied_, given = model->scale](int64_t i, int64_t k) {
      return nearest_value(type, given(i, k));
    };
  }
  right_ = model->values(multiplied_);
}

Entries Multiplier::left(const KnownOperand& x, double& bytes) const {
  if (!x.scales && !coding_) return x.values.at;
  const CodedModel model =
      !x.scales
          ? encoded(x.values, *coding_)
          : as_given(x, is_asked_ ? *coding_ : Coding{format_of(x.values.type, x.scales->type)});
  bytes += model.bytes;
  if (multiplied_.bits == 16) bytes += 2 * static_cast<double>(x.values.rows() * depth_);
  return model.values(multiplied_);
}

Expected Multiplier::sum(const std::function<double(int64_t)>& row, int64_t expert,
                         int64_t column) const {
  return sum_of(multiplied_, depth_, [&](int64_t k) { return row(k) * right(expert, column, k); });
}

Reference matmul_reference(const Matrix& a, const Matrix& b, bool transpose_b, bool allow_tf32,
                           bool pairs, const Epilogue& epilogue) {
  const int each = pairs ? 2 : 1;
  const auto at = [pairs](const Matrix& x, int64_t i, int64_t j) {
    return pairs ? unpacked(x, i4, i, j) : x.at(i, j);
  };
  const Type multiplied = pairs ? i8 : (a.type == f32 && allow_tf32 ? tf32 : a.type);
  const int64_t depth = a.columns() * each;
  Reference reference =
      product_reference(a, transpose_b ? b.rows() : b.columns() * each, depth, multiplied, epilogue,
                        [=](int64_t i, int64_t j) {
                          return sum_of(multiplied, depth, [&](int64_t k) {
                            return at(a, i, k) * (transpose_b ? at(b, j, k) : at(b, k, j));
                          });
                        });
  if (multiplied == i8) reference.workspace_bytes = (pairs ? 2 * a.bytes() : 0) + each * b.bytes();
  return reference;
}

Reference linear_reference(const KnownOperand& x, const Multiplier& by, const Epilogue& epilogue) {
  double bytes = 0;
  Reference reference =
      product_reference(x.values, by.columns(), by.depth(), by.multiplied(), epilogue,
                        [by, left = by.left(x, bytes)](int64_t i, int64_t j) {
                          return by.sum([&](int64_t k) { return left(i, k); }, 0, j);
                        });
  reference.workspace_bytes = bytes;
  return reference;
}

Reference rounding_linear_reference(const Matrix& x, const Matrix& weight,
                                    const Epilogue& epilogue) {
  const Matrix rounded{weight.type, x.shape, [=](int64_t i, int64_t k) {
                         return nearest_value(weight.type, x.at(i, k));
                       }};
  Reference reference = matmul_reference(rounded, weight, true, false, false, epilogue);
  reference.workspace_bytes += rounded.bytes();
  return reference;
}

Reference grouped_reference(const KnownOperand& x, const Multiplier& by, int64_t experts,
                            const MaybeMatrix& counts, const MaybeMatrix& row_experts, Type out) {
  const int64_t room = x.values.shape.size() == 3 ? x.values.shape[1] : 0;
  const auto expert_of = [=](int64_t row) -> int64_t {
    if (row_experts) return static_cast<int64_t>(row_experts->at(0, row));
    const auto count = [&](int64_t e) {
      return std::max<int64_t>(std::llround(counts->at(0, e)), 0);
    };
    if (room > 0) return row % room < count(row / room) ? row / room : -1;
    int64_t expert = 0;
    while (expert < experts && (row -= count(expert)) >= 0) ++expert;
    return expert;
  };
  double bytes = 16 * static_cast<double>(x.values.rows() + experts) + 8192;
  Reference reference =
      product_reference(x.values, by.columns(), by.depth(), by.multiplied(), {.out = out},
                        [=, left = by.left(x, bytes)](int64_t i, int64_t j) {
                          const int64_t expert = expert_of(i);
                          if (expert < 0 || expert >= experts) return kAnything;
                          return by.sum([&](int64_t k) { return left(i, k); }, expert, j);
                        });
  reference.workspace_bytes = bytes;
  reference.leaves_gaps = true;
  if (counts && counts->elements() == static_cast<double>(experts)) {
    double rows = 0;
    const auto all = static_cast<double>(x.values.rows());
    for (int64_t e = 0; e < std::min(experts, counts->columns()); ++e)
      rows += std::clamp(counts->at(0, e), 0.0, room > 0 ? static_cast<double>(room) : all);
    reference.flops *= std::min(rows / all, 1.0);
  }
  return reference;
}

}  // namespace tilewright::ops
