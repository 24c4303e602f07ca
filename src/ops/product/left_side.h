// Bringing activations into the form that a weight is multiplied with.
#pragma once

#include "ops/product/multiply.h"

namespace tilewright::ops {

/// That of given codes. Bytes do not say what they hold, but their scales do.
Format format_of(Type code, Type scale);

/// So that no sum of the products of such integers can overflow.
void check_integer_depth(const Checker& call, int64_t depth, int bits);

/// What floats of this type are quantised to for the product, if anything.
std::optional<Coding> coding_for(const Checker& call, const Multiplication& work, Type floats,
                                 std::string_view x_format, std::optional<double> amax_floor);

/// For a weight of 4 bits, codes are decoded: `bf16` holds nearly all of them exactly.
LeftSide left_side(Call& call, const Product& product, const Coded& x);
/// `live_rows` may be absent.
LeftSide left_side(Call& call, const Product& product, const Strided& floats,
                   const std::optional<Coding>& coding, const Strided& live_rows = {});
/// Checks codes that a caller gave.
LeftSide read_left_side(Call& call, const Multiplication& work, const Activations& x,
                        std::string_view x_format);

}  // namespace tilewright::ops
