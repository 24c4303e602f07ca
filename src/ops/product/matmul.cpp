#include "ops/product/left_side.h"
#include "support/check.h"

namespace tilewright::ops {
namespace {

constexpr Type kPairs = i4.with_lanes(2);

/// Pairs are taken as bytes.
Strided read_operand(Call& call, std::string_view name, TensorView tensor, Type type) {
  call.expect_type(name, tensor.type, std::array{type});
  if (type == kPairs) tensor.type = u8;
  return call.matrix(name, tensor, std::array{tensor.type});
}

}  // namespace

Array matmul(const TensorView& a, const TensorView& b, const MatmulOptions& options,
             const LaunchOptions& launch, const Loc& loc) {
  Call call("matmul", a, launch, loc);
  if (a.type != kPairs) call.expect_type("a", a.type, std::array{bf16, f16, f32, i8});
  const int lanes = a.type.lanes;
  Multiplication work{{.operand = a.type == f32 && options.allow_tf32 ? tf32 : a.type,
                       .transpose_b = options.transpose_b},
                      {call.rows(read_operand(call, "a", a, a.type))}};
  if (b.shape.size() != 2)
    call.refuse(format("`b` must have 2 dimensions, but has {}", b.shape.size()));
  const int64_t k = work.a.values.columns() * lanes;
  call.expect_shape(
      "b", b, options.transpose_b ? Shape{b.shape[0], k / lanes} : Shape{k, b.shape[1]},
      options.transpose_b ? "N x K with `transpose_b`" : "K x N without `transpose_b`");
  work.b.rows = options.transpose_b ? b.shape[0] : b.shape[1] * lanes;
  work.b.columns = k;

  // A transposed view is the other order.
  Strided stored = read_operand(call, "b", b, a.type);
  if (lanes == 1 && stored.strides[0] == 1 && stored.strides[1] > 1) {
    stored = stored.transposed();
    work.product.transpose_b = !options.transpose_b;
  }
  work.b.values = call.rows(stored);
  const bool is_integer = a.type.is_integer();
  if (is_integer) check_integer_depth(call, k, a.type.bits);
  Array out = work.add_result(call, a, options.bias, options.activation,
                              options.out_dtype.value_or(is_integer ? i32 : a.type));
  if (is_integer) {
    // The tensor cores take bytes that follow each other along K, and no narrower integers.
    const Type code = a.type.scalar();
    work.a.values = as_bytes(call, work.a.values, code, false);
    work.b.values = as_bytes(call, work.b.values, code, !work.product.transpose_b);
    work.product.operand = i8, work.product.transpose_b = true;
  }
  work.run(call, as_matrix(out));
  return out;
}

}  // namespace tilewright::ops
