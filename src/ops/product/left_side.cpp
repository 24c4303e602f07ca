#include "ops/product/left_side.h"

#include <fmt/format.h>

#include "support/integers.h"

namespace tilewright::ops {
namespace {

using enum Format;

/// The formats of activations that a weight takes.
std::vector<Format> partners(const Checker& call, const Multiplication& work) {
  if (!work.b.format) call.refuse("a weight of floats takes only floats, with no `x_format`");
  if (work.product.operand == e4m3) return {Fp8Block, Fp8Tensor, Fp8Row};
  if (work.product.operand == i8) return {Int8};
  return {Fp8Block, Fp8Tensor, Fp8Row, Int8, Int4, Mxfp4, Nvfp4};
}

}  // namespace

Format format_of(Type code, Type scale) {
  if (code == e4m3) return Fp8Block;
  if (scale == f32) return Int8;
  return scale == e4m3 ? Nvfp4 : (scale.bits == 8 ? Mxfp4 : Int4);
}

void check_integer_depth(const Checker& call, int64_t depth, int bits) {
  const int64_t limit = int64_t{1} << (31 - 2 * (bits - 1));
  if (depth >= limit)
    call.refuse(fmt::format("K is {}, and from {} on a sum could overflow int32", depth, limit));
}

std::optional<Coding> coding_for(const Checker& call, const Multiplication& work, Type floats,
                                 std::string_view x_format, std::optional<double> amax_floor) {
  call.expect_not_negative("amax_floor", amax_floor.value_or(0));
  const Type operand = work.product.operand;
  if (operand == i8 && !amax_floor) amax_floor = traits(*work.b.format).floor;
  if (!x_format.empty()) {
    const Format format = read_format(call, "x_format", x_format, partners(call, work));
    if (format == Fp8Tensor && work.b.experts)
      call.refuse("rows that have no expert would count in fp8_tensor's scale: use fp8_row");
    return Coding{.format = format,
                  .amax_floor = amax_floor,
                  .decoded = operand.bits == 16 ? std::optional(operand) : std::nullopt};
  }
  if (operand == e4m3) return Coding{work.b.format == Fp8Block ? Fp8Block : Fp8Row, {}, amax_floor};
  if (operand == i8) return Coding{Int8, {}, amax_floor};
  if (floats != operand) {
    call.refuse(fmt::format("for this weight `x` must be {}, but is {}{}", operand.name(),
                            floats.name(),
                            work.b.format && floats == f16
                                ? ", which needs int4 with scales in float16, or an `x_format`"
                                : ""));
  }
  return std::nullopt;
}

LeftSide left_side(Call& call, const Product& product, const Coded& x) {
  LeftSide side{x.codes, x.scales};
  if (!x.outer.is_absent()) side.factors = x.outer.transposed(), side.factors.strides[1] = 1;
  if (product.operand.bits == 16) return {decode(call, x, product.operand), {}, side.factors};
  if (product.operand == i8) check_integer_depth(call, x.columns, 8);
  if (product.operand == e4m3 && side.scales.is_absent()) {
    std::swap(side.scales, side.factors);
    side.scales.shape[1] = pieces(x.columns, kScaleGroup), side.scales.strides[1] = 0;
  }
  return side;
}

LeftSide left_side(Call& call, const Product& product, const Strided& floats,
                   const std::optional<Coding>& coding, const Strided& live_rows) {
  if (!coding) return {floats};
  LeftSide side = left_side(call, product, encode(call, floats, *coding, live_rows));
  side.are_scales_padded = true;
  return side;
}

LeftSide read_left_side(Call& call, const Multiplication& work, const Activations& x,
                        std::string_view x_format) {
  const std::vector<Format> allowed = partners(call, work);
  Format format =
      work.product.operand.bits == 8 ? allowed[0] : format_of(x.values.type, x.scales->type);
  if (!x_format.empty()) format = read_format(call, "x_format", x_format, allowed);
  const int64_t k = work.b.columns;
  if (!x.values.shape.empty()) {
    call.expect_shape("x", x.values, with_columns(x.values, k / columns_in(format, 1)),
                      "to match the weight's K");
  }
  const Coded coded = read_coded(call, "x", {x.values, *x.scales, x.extra}, {format});
  if (coded.columns != k) call.refuse(fmt::format("codes come in pairs, but K is {}", k));
  return left_side(call, work.product, coded);
}

}  // namespace tilewright::ops
