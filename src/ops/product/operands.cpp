#include <numbers>

#include "ops/product/product.h"

namespace tilewright::ops {
namespace {

Expr activate(Activation activation, const Expr& x) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  switch (activation) {
    case Activation::None: break;
    case Activation::Relu: return select(x < 0.0, 0.0, x);
    case Activation::Gelu: return 0.5 * x * (1.0 + erf(x * (1 / sqrt2)));
    case Activation::GeluTanh:
      return x * sigmoid((2 * sqrt2 * inv_sqrtpi) * (x + 0.044715 * x * x * x));
    case Activation::Silu: return x * sigmoid(x);
  }
  return x;
}

}  // namespace

Operands::Operands(KernelBuilder& kernel, const Product& product)
    : product(product),
      m(kernel.dynamic("m")),
      n(kernel.dynamic("n")),
      k(kernel.dynamic("k")),
      a(declare_rows(kernel, "a", product.unquantised.value_or(product.operand), m, k)),
      b(product.transpose_b ? declare_rows(kernel, "b", product.operand, n, k)
                            : declare_rows(kernel, "b", product.operand, k, n)),
      out(kernel.input("out", product.out, {m, n})),
      bias(product.has_bias_rows ? declare_rows(kernel, "bias", *product.bias, m, n)
                                 : kernel.input("bias", product.bias.value_or(f32), {n})),
      a_scales(kernel, "a_scales", product.a_scale),
      b_scales(kernel, "b_scales", product.b_scale) {}

Expr Operands::finish(const Expr& sum, const Expr& row, const Expr& column) const {
  if (!product.bias) return activate(product.activation, sum);
  return activate(product.activation,
                  sum + cast(f32, product.has_bias_rows ? bias(row, column) : bias(column)));
}

Expr Operands::a_scale(const Expr& row, const Expr& group) const {
  return a_scales(min(row, m - 1), group);
}

Expr Operands::b_scale(const Expr& column, const Expr& group) const {
  return b_scales(min(column, n - 1) / product.b_scale_rows, group);
}

}  // namespace tilewright::ops
