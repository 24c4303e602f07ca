// The ways in which a product's operands are coded.
#pragma once

#include "ops/call.h"
#include "ops/quantize/quantize.h"

namespace tilewright::ops {

/// The depth, and the rows of a weight, that share a scale in FP8.
inline constexpr int kScaleGroup = 128;

enum class Format : uint8_t { Fp8Block, Fp8Tensor, Fp8Row, Int8, Ternary, Int4, Mxfp4, Nvfp4 };

inline constexpr std::array kFormats{Format::Fp8Block, Format::Fp8Tensor, Format::Fp8Row,
                                     Format::Int8,     Format::Ternary,   Format::Int4,
                                     Format::Mxfp4,    Format::Nvfp4};

/// A value is `(code - zero) * scale * outer`, where a group has the zero and the scale, and a row
/// or a whole matrix the outer scale. Each format leaves some of those out.
struct Traits {
  std::string_view name;
  Type code;
  int group;  ///< The usual number of columns in one, or 0.
  /// What the largest magnitude is divided by for an outer scale, or 0.
  double outer_range;
  double floor;  ///< The least that it usually counts as.
};

const Traits& traits(Format format);
Format read_format(const Checker& call, std::string_view parameter, std::string_view name,
                   std::span<const Format> allowed = kFormats);

/// How floats are to be coded.
struct Coding {
  Format format;
  /// For a weight, the rows of each matrix. Activations have outer scales by row if they can.
  std::optional<int64_t> matrix_rows;
  std::optional<double> amax_floor;
  int group = traits(format).group;
  /// If there is one, `encode` gives at once the floats that `decode` would make of its codes.
  std::optional<Type> decoded;

  bool has_outer_by_row() const;
  /// What the quantisers of `quantize` would be asked, if they have this format.
  std::optional<Request> request(int64_t columns) const;
  /// Below it, a scale or its inverse would not be normal.
  double least_outer() const;
  /// Of a group's scale, if no request says.
  Type scale_type(Type input) const;
};

}  // namespace tilewright::ops
