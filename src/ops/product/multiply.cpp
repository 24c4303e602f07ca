#include "ops/product/multiply.h"

#include <algorithm>

#include "cpu/thread_pool.h"
#include "ops/product/cpu_dots.h"
#include "ops/product/cpu_kernel.h"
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

LeftSide LeftSide::some_rows(int64_t first, int64_t count) const {
  return {values.some_rows(first, count), scales.some_rows(first, count),
          factors.some_rows(first, count), are_scales_padded};
}

Multiplication Multiplication::with_weight(const Matrices& weight, Type floats,
                                           std::string_view x_format) {
  Product product{.operand = weight.format ? traits(*weight.format).code : weight.values.type,
                  .is_b_settled = weight.are_settled,
                  .b_scale = weight.block_scales.maybe_type().value_or(f32),
                  .b_scale_rows = weight.block_rows,
                  .woven = weight.woven,
                  .has_column_factors = !weight.factors.is_absent(),
                  .is_grouped = weight.experts.has_value()};
  if (product.operand.bits == 2) product.operand = i8;
  // Other scales, and values that a quantiser has rounded up, may lie outside the range of `f16`.
  const bool takes_f16 = weight.woven && weight.woven->scale == f16 && x_format.empty();
  if (product.operand.bits == 4) product.operand = floats == f16 && takes_f16 ? f16 : bf16;
  return {.product = product, .b = weight};
}

void Multiplication::set_left(const LeftSide& side) {
  a = side;
  product.a_scale = side.scales.maybe_type().value_or(f32);
  product.has_row_factors = !side.factors.is_absent();
}

Array Multiplication::add_result(Call& call, const TensorView& like, const MaybeTensor& given_bias,
                                 std::string_view activation, Type type) {
  const Shape shape = with_columns(like, b.rows);
  if (type == i32 && product.operand.is_integer() && !b.format) {
    if (given_bias || !activation.empty())
      call.refuse("a result in int32 has no bias or activation: give a float `out_dtype`");
  } else {
    call.expect_type("out_dtype", type, kFloats);
  }
  product.out = type;
  if (!activation.empty()) {
    product.activation = static_cast<Activation>(
        1 + call.choose("activation", activation, {"relu", "gelu", "gelu_tanh", "silu"}));
  }
  const auto is_one = [](int64_t extent) { return extent == 1; };
  product.has_bias_rows = given_bias && given_bias->shape.size() > 1;
  if (product.has_bias_rows && !std::ranges::equal(given_bias->shape, shape) &&
      given_bias->shape.back() == b.rows &&
      std::all_of(given_bias->shape.begin(), given_bias->shape.end() - 1, is_one)) {
    product.has_bias_rows = false;
    bias = call.rows("bias", *given_bias, kFloats).flat();
  } else if (product.has_bias_rows) {
    call.expect_shape("bias", *given_bias, shape, "or be one row of that");
    bias = call.rows("bias", *given_bias, kFloats);
  } else {
    bias = call.vector("bias", given_bias, b.rows);
  }
  product.bias = bias.maybe_type();
  return call.output(type, shape);
}

bool Multiplication::suits_ring(const Machine& machine) const {
  return machine.target.kind != Target::Host && machine.target.gpu.is_hopper() &&
         product.operand.bits <= 16 && b.columns > 0 && suits_tma(a.values) && suits_tma(b.values);
}

void Multiplication::run(Call& call, const Strided& out, int64_t fewest, int64_t most) const {
  if (out.is_empty()) return;
  if (grouping) return run_grouped(call, out);
  const auto schedule_for = [&](int64_t rows) -> std::optional<Schedule> {
    if (!suits_ring(call.machine())) return std::nullopt;
    return choose_schedule(product, {rows, b.rows, b.columns}, call.machine().processors);
  };
  if (call.is_rehearsal()) {
    for (const int64_t count : telling_row_counts()) {
      const int64_t rows = std::clamp(count, fewest, most);
      launch(call, out, rows, schedule_for(rows));
    }
    return;
  }
  const int64_t rows = out.rows();
  const std::optional<Schedule> whole = schedule_for(rows);
  const int64_t step = whole ? whole->rows_at_once : rows;
  if (rows < step + step / 2) return launch(call, out, rows, whole);
  for (int64_t top = 0, count = 0; top < rows; top += count) {
    count = rows - top < step + step / 2 ? rows - top : step;
    Multiplication part = *this;
    part.a = a.some_rows(top, count);
    if (product.has_bias_rows) part.bias = bias.some_rows(top, count);
    part.launch(call, out.some_rows(top, count), count, schedule_for(count));
  }
}

void Multiplication::run_grouped(Call& call, const Strided& out) const {
  const auto start = [&](int64_t rows, int64_t experts) {
    std::optional<Schedule> schedule;
    if (suits_ring(call.machine())) {
      schedule = choose_grouped_schedule(product, {rows, b.rows, b.columns}, experts,
                                         call.machine().processors);
    }
    launch(call, out, rows, schedule, experts);
  };
  const int64_t experts = grouping->experts;
  if (experts == 0) return;
  if (!call.is_rehearsal()) {
    const int64_t rows = std::max<int64_t>(grouping->expected_rows, 1);
    return start(rows, std::min(experts, pieces(out.rows(), rows)));
  }
  for (int64_t rows = 1; rows <= kLongestSide; rows *= 2) start(rows, 1), start(rows, experts);
}

void Multiplication::launch(Call& call, const Strided& out, int64_t rows,
                            const std::optional<Schedule>& schedule, int64_t experts) const {
  const auto usual_tiles = [&](int64_t tile_rows) {
    return grouping ? grouping->usual_tiles(out.rows(), tile_rows) : 0;
  };
  const auto start = [&](const auto& recipe, int64_t tile_rows, auto... more) {
    const Strided tiles = grouping ? grouping->list_tiles(call, out.rows(), tile_rows) : Strided();
    const Strided& b_scales = b.block_scales;
    call.launch(recipe, {a.values, b.values, out, bias, a.scales.flat(), a.scales.strides[0],
                         a.scales.strides[1], b_scales.flat(), b_scales.strides[0],
                         b_scales.strides[1], b.scales, b.zeros, a.factors.flat(), b.factors,
                         a.factors.strides[0], tiles, usual_tiles(tile_rows), more...});
  };
  if (call.machine().target.kind == Target::Host) {
    if (CpuDotsRecipe::suits(product, rows))
      return start(CpuDotsRecipe{product}, CpuDotsRecipe::kRows);
    const auto recipe = CpuRecipe::fitting(product, rows <= kFewRows, b.rows, b.columns);
    const auto threads = static_cast<int>(pieces(cpu::thread_count(), experts));
    const auto [strips, panels] = choose_block(recipe, grouping ? 2 * rows : rows, b.rows, threads);
    return start(recipe, strips * recipe.strip_rows(), strips, panels);
  }
  if (!schedule) {
    const PlainRecipe recipe{product, rows <= kFewRows};
    return start(recipe, recipe.rows());
  }
  const Tiling& tiling = schedule->tiling;
  const int64_t clusters =
      grouping
          ? std::min(schedule->clusters, usual_tiles(tiling.rows) * pieces(b.rows, tiling.columns))
          : schedule->clusters;
  const auto start_ring = [&](const Strided& by_group) {
    start(RingRecipe{product, tiling, !by_group.is_absent()}, tiling.rows, by_group, least_amax,
          clusters, schedule->lead);
  };
  const bool can_load = a.scales.maybe_type() == f32 && tiling.rows % 32 == 0 &&
                        (!grouping || tiling.is_persistent());
  const Strided by_group = a.scales.transposed();
  const bool loads = can_load && by_group.strides[1] == 1 && by_group.strides[0] >= out.rows() &&
                     suits_tma(by_group);
  start_ring(loads ? by_group : Strided());
  // With other numbers of rows, the same layout may have another alignment.
  if (call.is_rehearsal() && can_load && !a.are_scales_padded)
    start_ring(loads ? Strided() : padded_like(a.scales).transposed());
}

}  // namespace tilewright::ops
