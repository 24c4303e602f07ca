#include "ops/product/multiply.h"
#include "support/check.h"

namespace tilewright::ops {

Array matmul(const TensorView& a, const TensorView& b, const MatmulOptions& options,
             const LaunchOptions& launch, const Loc& loc) {
  Call call("matmul", a, launch, loc);
  Multiplication work{{.operand = a.type == f32 && options.allow_tf32 ? tf32 : a.type,
                       .transpose_b = options.transpose_b},
                      call.rows("a", a, kFloats)};
  if (b.shape.size() != 2)
    call.refuse(format("`b` must have 2 dimensions, but has {}", b.shape.size()));
  const int64_t k = work.a.columns();
  call.expect_shape(
      "b", b, options.transpose_b ? Shape{b.shape[0], k} : Shape{k, b.shape[1]},
      options.transpose_b ? "N x K with `transpose_b`" : "K x N without `transpose_b`");

  // A transposed view is the other order.
  Strided stored = call.matrix("b", b, std::array{a.type});
  if (stored.strides[0] == 1 && stored.strides[1] > 1) {
    stored = stored.transposed();
    work.product.transpose_b = !options.transpose_b;
  }
  work.b = call.rows(stored);
  Array out =
      work.add_result(call, a, options.bias, options.activation, options.out.value_or(a.type));
  work.run(call, out);
  return out;
}

}  // namespace tilewright::ops
