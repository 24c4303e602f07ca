#include <algorithm>

#include "ops/product/multiply.h"
#include "ops/product/schedule.h"
#include "ops/quantize/quantize.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

constexpr std::array kScaleTypes{f32, e8m0};

struct Weight {
  Strided codes, scales;
  int scale_rows;
};

Strided read_matrix(Call& call, const TensorView& weight, std::span<const Type> types) {
  if (weight.shape.size() != 2)
    call.refuse(format("`weight` must be N x K, but has {} dimensions", weight.shape.size()));
  return call.matrix("weight", weight, types);
}

Weight read_weight(Call& call, const QuantizedView& weight) {
  const Strided codes = read_matrix(call, weight.codes, std::array{e4m3});
  const int64_t groups = pieces(codes.columns(), kScaleGroup);
  const Shape by_block{pieces(codes.rows(), kScaleGroup), groups};
  const bool is_by_row =
      codes.rows() > 1 && std::ranges::equal(weight.scales.shape, Shape{codes.rows(), groups});
  if (!is_by_row && !std::ranges::equal(weight.scales.shape, by_block)) {
    call.expect_shape(
        "weight_scales", weight.scales, by_block,
        format("for blocks of 128 x 128, or ({}, {}) for 1 x 128", codes.rows(), groups));
  }
  return {codes, call.matrix("weight_scales", weight.scales, kScaleTypes),
          is_by_row ? 1 : kScaleGroup};
}

/// `fill` is given the codes and the scales. The copy after it lets no later kernel start early.
template <class Fill>
PreparedWeight prepare(Call& call, std::string_view format, const Strided& like, int64_t scale_rows,
                       Fill fill) {
  call.choose("format", format, {"fp8_block"});
  const Shape groups{pieces(like.rows(), scale_rows), pieces(like.columns(), kScaleGroup)};
  PreparedWeight weight{std::string(format), call.output(e4m3, {like.rows(), like.columns()}),
                        call.output(f32, groups)};
  const Strided scales = call.workspace(f32, groups[0], groups[1]);
  fill(as_matrix(weight.codes), scales);
  call.copy(scales, as_matrix(weight.scales));
  return weight;
}

/// Quantises `a` into rows that suit TMA, and scales of which each group's lie together.
Multiplication quantized(Call& call, Multiplication work) {
  const int64_t rows = work.a.rows();
  const int64_t columns = work.a.columns();
  const Strided codes = call.workspace(e4m3, rows, columns);
  work.a_scales = call.workspace(f32, pieces(columns, kScaleGroup), round_up(rows, 4)).transposed();
  work.a_scales.shape[0] = rows;
  work.are_a_scales_padded = true;
  quantize_into(call, Scheme(), work.least_amax, work.a, codes, work.a_scales);
  work.a = codes;
  return work;
}

}  // namespace

PreparedWeight prepare_weight(const TensorView& weight, std::string_view format,
                              const LaunchOptions& launch, const Loc& loc) {
  Call call("prepare_weight", weight, launch, loc, Call::Always);
  if (weight.type == e4m3) call.refuse("a weight of codes needs its scales: give it as a pair");
  const Strided floats = call.rows(read_matrix(call, weight, kFloats));
  return prepare(
      call, format, floats, kScaleGroup, [&](const Strided& codes, const Strided& scales) {
        quantize_into(call, {.group_rows = kScaleGroup}, kWeightFloor, floats, codes, scales);
      });
}

PreparedWeight prepare_weight(const QuantizedView& weight, std::string_view format,
                              const LaunchOptions& launch, const Loc& loc) {
  Call call("prepare_weight", weight.codes, launch, loc, Call::Always);
  const Weight given = read_weight(call, weight);
  return prepare(call, format, given.codes, given.scale_rows,
                 [&](const Strided& codes, const Strided& scales) {
                   given.codes.strides == codes.strides ? call.copy(given.codes, codes)
                                                        : call.gather(given.codes, codes);
                   call.gather(given.scales, scales);
                 });
}

Array linear(const Activations& x, const QuantizedView& weight, bool is_prepared,
             const LinearOptions& options, const LaunchOptions& launch, const Loc& loc) {
  Call call("linear", x.values, launch, loc);
  const Weight w = read_weight(call, weight);
  Multiplication work{.b = call.rows(w.codes), .b_scales = w.scales};
  work.product = {.operand = e4m3,
                  .is_b_settled = is_prepared && work.b.data == w.codes.data,
                  .b_scale = w.scales.type,
                  .b_scale_rows = w.scale_rows};
  if (x.values.type == e4m3 && !x.scales)
    call.refuse("codes need their scales: give `x` as a pair");
  work.a =
      x.scales ? call.rows("x", x.values, std::array{e4m3}) : call.rows("x", x.values, kFloats);
  const int64_t k = w.codes.columns();
  call.expect_shape("x", x.values, with_columns(x.values, k), "to match the weight's K");
  if (x.scales) {
    call.expect_shape("x_scales", *x.scales, with_columns(x.values, pieces(k, kScaleGroup)),
                      "one for each 128 of a row");
    work.a_scales = call.matrix("x_scales", *x.scales, kScaleTypes);
    work.product.a_scale = x.scales->type;
  }
  call.expect_not_negative("amax_floor", options.amax_floor);
  work.least_amax = Scheme().least_amax(options.amax_floor);
  Array out = work.add_result(call, x.values, options.bias, options.activation, options.out);

  if (x.scales) {
    work.run(call, out);
    return out;
  }
  // A few rows are quantised sooner by every block than by a launch of their own.
  const bool can_fuse =
      work.suits_ring(call.machine()) && k % 16 == 0 && work.columns() <= kMostQuantisingColumns;
  const int64_t fused = can_fuse ? kMostQuantisedRows : 0;
  if (fused > 0 && (work.a.rows() <= fused || call.is_rehearsal())) {
    Multiplication at_once = work;
    at_once.product.unquantised = work.a.type;
    at_once.run(call, out, 1, fused);
  }
  if (work.a.rows() > fused || call.is_rehearsal()) quantized(call, work).run(call, out, fused + 1);
  return out;
}

Array linear(const Activations& x, const PreparedWeight& weight, const LinearOptions& options,
             const LaunchOptions& launch, const Loc& loc) {
  Checker("linear", loc).choose("weight.format", weight.format, {"fp8_block"});
  return linear(x, {weight.codes, weight.scales}, true, options, launch, loc);
}

Array linear(const Activations& x, const QuantizedView& weight, const LinearOptions& options,
             const LaunchOptions& launch, const Loc& loc) {
  return linear(x, weight, false, options, launch, loc);
}

}  // namespace tilewright::ops
