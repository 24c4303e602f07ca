#include <fmt/format.h>

#include <utility>

#include "ops/gguf/product.h"
#include "ops/product/left_side.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

Type result_type(const Activations& x, std::optional<Type> asked) {
  return asked.value_or(x.values.type == f16 ? f16 : bf16);
}

Strided read_floats(Call& call, const Activations& x, int64_t k) {
  if (x.values.type.total_bits() == 8 || x.extra)
    call.refuse("codes need their scales: give `x` as a pair");
  const Strided floats = call.rows("x", x.values, kFloats);
  call.expect_shape("x", x.values, with_columns(x.values, k), "to match the weight's K");
  return floats;
}

Grouping read_grouping(Call& call, const TensorView& x, int64_t experts,
                       const GroupedOptions& options) {
  if (options.counts.has_value() == options.row_experts.has_value())
    call.refuse("give either `counts` or `row_experts`");
  const bool has_room = x.shape.size() == 3 && options.counts && x.shape[0] == experts;
  if (x.shape.size() != 2 && !has_room) {
    call.refuse(fmt::format("`x` must be M x K, or with `counts` {} x M x K, but has shape ({})",
                            experts, fmt::join(x.shape, ", ")));
  }
  Grouping grouping{experts,
                    has_room ? x.shape[1] : pieces(x.shape[0], std::max<int64_t>(experts, 1))};
  if (has_room) grouping.room = x.shape[1];
  if (options.expected_rows) {
    call.expect_within("expected_rows", *options.expected_rows, 0, kLongestSide);
    grouping.expected_rows = *options.expected_rows;
  }
  if (options.counts) {
    call.expect_shape("counts", *options.counts, {experts}, "one for each expert");
    grouping.counts = call.rows("counts", *options.counts, kIndices);
  } else {
    call.expect_shape("row_experts", *options.row_experts, {x.shape[0]}, "one for each row");
    grouping.row_experts = call.rows("row_experts", *options.row_experts, kIndices);
  }
  return grouping;
}

}  // namespace

Array linear(const Activations& x, const Weight& weight, const LinearOptions& options,
             const LaunchOptions& launch, const Loc& loc) {
  Call call("linear", x.values, launch, loc);
  if (const BlockFormat* format = block_format(call, weight.format))
    return linear_of_blocks(call, x, read_panels(call, *format, weight), options,
                            result_type(x, options.out_dtype));
  Multiplication work = Multiplication::with_weight(read_weight(call, "weight", weight),
                                                    x.values.type, options.x_format);
  if (work.b.experts) call.refuse("`weight` must be N x K; experts are for `grouped_linear`");
  const auto add_result = [&] {
    return work.add_result(call, x.values, options.bias, options.activation,
                           result_type(x, options.out_dtype));
  };
  if (x.scales) {
    work.set_left(read_left_side(call, work, x, options.x_format));
    Array out = add_result();
    work.run(call, as_matrix(out));
    return out;
  }

  const int64_t k = work.b.columns;
  Strided floats = read_floats(call, x, k);
  if (!weight.scales && floats.type == f32) {
    const Strided rounded = call.workspace(weight.values.type, floats.rows(), k);
    call.gather(std::exchange(floats, rounded), rounded);
  }
  work.a.values = floats;
  const std::optional<Coding> coding =
      coding_for(call, work, floats.type, options.x_format, options.amax_floor);
  Array out = add_result();
  // A few rows are quantised sooner by every block than by a launch of their own.
  const bool can_fuse = work.product.is_scaled() && coding->format == Format::Fp8Block &&
                        work.suits_ring(call.machine()) && k % 16 == 0 &&
                        work.b.rows <= kMostQuantisingColumns;
  const int64_t fused = can_fuse ? kMostQuantisedRows : 0;
  if (fused > 0 && (floats.rows() <= fused || call.is_rehearsal())) {
    Multiplication at_once = work;
    at_once.product.unquantised = floats.type;
    at_once.least_amax = coding->request(k)->least_amax;
    at_once.run(call, as_matrix(out), 1, fused);
  }
  if (floats.rows() > fused || call.is_rehearsal()) {
    work.set_left(left_side(call, work.product, floats, coding));
    work.run(call, as_matrix(out), fused + 1);
  }
  return out;
}

Array grouped_linear(const Activations& x, const Weight& weight, const GroupedOptions& options,
                     const LaunchOptions& launch, const Loc& loc) {
  Call call("grouped_linear", x.values, launch, loc);
  Multiplication work = Multiplication::with_weight(read_weight(call, "weight", weight),
                                                    x.values.type, options.x_format);
  if (!work.b.experts) call.refuse("`weight` must be E x N x K");
  Grouping grouping = read_grouping(call, x.values, *work.b.experts, options);
  work.grouping = &grouping;
  if (x.scales) {
    work.set_left(read_left_side(call, work, x, options.x_format));
  } else {
    const Strided floats = read_floats(call, x, work.b.columns);
    const std::optional<Coding> coding =
        coding_for(call, work, floats.type, options.x_format, options.amax_floor);
    work.set_left(left_side(call, work.product, floats, coding));
  }
  Array out = work.add_result(call, x.values, {}, "", result_type(x, options.out_dtype));
  work.run(call, as_matrix(out));
  return out;
}

}  // namespace tilewright::ops
