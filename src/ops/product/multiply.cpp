#include "ops/product/multiply.h"

#include <algorithm>

#include "cpu/thread_pool.h"
#include "ops/product/cpu_kernel.h"
#include "ops/product/schedule.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

constexpr int kFewRows = 32;

bool suits_tma(const Strided& matrix) {
  return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 &&
         matrix.strides[0] * matrix.type.bytes() % 16 == 0;
}

/// Only for a rehearsal: scales that TMA could load.
Strided padded_like(Strided scales) {
  scales.data = static_cast<char*>(scales.data) - reinterpret_cast<uintptr_t>(scales.data) % 16;
  scales.strides = {1, round_up(scales.rows(), 4)};
  return scales;
}

}  // namespace

Array Multiplication::add_result(Call& call, const TensorView& like, const MaybeTensor& given_bias,
                                 std::string_view activation, Type type) {
  const Shape shape = with_columns(like, columns());
  call.expect_type("out_dtype", type, kFloats);
  product.out = type;
  if (!activation.empty()) {
    product.activation = static_cast<Activation>(
        1 + call.choose("activation", activation, {"relu", "gelu", "gelu_tanh", "silu"}));
  }
  const auto is_one = [](int64_t extent) { return extent == 1; };
  product.has_bias_rows = given_bias && given_bias->shape.size() > 1;
  if (product.has_bias_rows && !std::ranges::equal(given_bias->shape, shape) &&
      given_bias->shape.back() == columns() &&
      std::all_of(given_bias->shape.begin(), given_bias->shape.end() - 1, is_one)) {
    product.has_bias_rows = false;
    bias = call.rows("bias", *given_bias, kFloats).flat();
  } else if (product.has_bias_rows) {
    call.expect_shape("bias", *given_bias, shape, "or be one row of that");
    bias = call.rows("bias", *given_bias, kFloats);
  } else {
    bias = call.vector("bias", given_bias, columns());
  }
  product.bias = bias.maybe_type();
  return call.output(type, shape);
}

bool Multiplication::suits_ring(const Machine& machine) const {
  return machine.target.kind != Target::Host && machine.target.gpu.is_hopper() &&
         product.operand.bits <= 16 && a.columns() > 0 && suits_tma(a) && suits_tma(b);
}

void Multiplication::run(Call& call, const Array& result, int64_t fewest, int64_t most) const {
  const Strided out = as_matrix(result);
  if (out.is_empty()) return;
  if (call.is_rehearsal()) {
    for (const int64_t rows : telling_row_counts())
      launch(call, out, std::clamp(rows, fewest, most));
    return;
  }
  const int64_t step =
      suits_ring(call.machine())
          ? choose_schedule(product, {a.rows(), columns(), a.columns()}, call.machine().processors)
                .rows_at_once
          : a.rows();
  for (int64_t top = 0, count = 0; top < a.rows(); top += count) {
    count = a.rows() - top < step + step / 2 ? a.rows() - top : step;
    Multiplication part = *this;
    part.a = a.some_rows(top, count);
    part.a_scales = a_scales.some_rows(top, count);
    if (product.has_bias_rows) part.bias = bias.some_rows(top, count);
    part.launch(call, out.some_rows(top, count), count);
  }
}

void Multiplication::launch(Call& call, const Strided& out, int64_t rows) const {
  const auto start = [&](const auto& recipe, auto... more) {
    call.launch(recipe, {a, b, out, bias, a_scales.flat(), a_scales.strides[0], a_scales.strides[1],
                         b_scales.flat(), b_scales.strides[0], b_scales.strides[1], more...});
  };
  if (call.machine().target.kind == Target::Host) {
    const auto recipe = CpuRecipe::fitting(product, rows <= kFewRows, columns(), a.columns());
    const auto [strips, panels] = choose_block(recipe, rows, columns(), cpu::thread_count());
    return start(recipe, strips, panels);
  }
  if (!suits_ring(call.machine())) return start(PlainRecipe{product, rows <= kFewRows});
  const auto [tiling, blocks, lead, at_once] =
      choose_schedule(product, {rows, columns(), a.columns()}, call.machine().processors);
  const Strided by_group = a_scales.transposed();
  const bool can_load = !a_scales.is_absent() && a_scales.type == f32 && tiling.rows % 32 == 0;
  const bool loads = can_load && by_group.strides[1] == 1 && by_group.strides[0] >= a.rows() &&
                     suits_tma(by_group);
  start(RingRecipe{product, tiling, loads}, loads ? by_group : Strided(), least_amax, blocks, lead);
  // With other numbers of rows, the same layout may have another alignment.
  if (call.is_rehearsal() && can_load && !are_a_scales_padded) {
    const Strided padded = padded_like(a_scales).transposed();
    start(RingRecipe{product, tiling, !loads}, loads ? Strided() : padded, least_amax, blocks,
          lead);
  }
}

}  // namespace tilewright::ops
