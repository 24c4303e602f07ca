#include "ops/formats/coded.h"

#include <fmt/format.h>

#include <algorithm>

#include "ops/formats/kernels.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

bool has_shape(const TensorView& tensor, const Shape& shape) {
  return std::ranges::equal(tensor.shape, shape);
}

Strided read_codes(Call& call, const std::string& name, TensorView codes, Type code) {
  if (code.bits == 8) return call.rows(name, codes, std::array{code});
  if (codes.type == code.with_lanes(2) || (codes.type == i8 && code == i4)) codes.type = u8;
  return call.dense(call.matrix(name, codes, std::array{u8}));
}

/// Scales for all, for each matrix of a weight, or for each row. Nothing if they are none of those.
std::optional<Strided> as_outer(Call& call, const std::string& name, const TensorView& scales,
                                const TensorView& codes, const Strided& rows, int64_t matrices) {
  const bool is_one = std::ranges::all_of(scales.shape, [](int64_t n) { return n == 1; });
  const bool is_by_matrix =
      matrices > 1 && (has_shape(scales, {matrices}) || has_shape(scales, {matrices, 1, 1}));
  if (!is_one && !is_by_matrix && !has_shape(scales, with_columns(codes, 1))) return std::nullopt;
  const Strided given = call.matrix(name, scales, std::array{f32});
  const int64_t step = given.strides[given.rows() == 1 ? 1 : 0];
  const int64_t each = matrices == 0 ? 0 : rows.rows() / matrices;
  Strided outer = dense_matrix(given.data, f32, given.device, matrices, each);
  outer.strides = {is_one ? 0 : step * (is_by_matrix ? 1 : each),
                   is_one || is_by_matrix ? 0 : step};
  return outer;
}

void check_pairs(const Checker& call, Format format, int64_t columns) {
  if (traits(format).code.bits == 4 && columns % 2 != 0) {
    call.refuse(
        fmt::format("{} codes come in pairs, but rows have {}", traits(format).name, columns));
  }
}

/// One for each matrix. The ternary one is the mean magnitude.
Strided outer_scales(Call& call, const Strided& x, const Coding& coding) {
  const double range = traits(coding.format).outer_range;
  const bool sums = coding.format == Format::Ternary;
  const int64_t each = coding.matrix_rows.value_or(x.rows());
  const Strided by_row = measure(call, x, sums, 1, 0);
  Strided by_matrix =
      dense_matrix(by_row.data, f32, x.device, x.rows() / std::max<int64_t>(each, 1), each);
  // So that one kernel serves any number of rows.
  if (by_matrix.rows() == 1) by_matrix.strides[0] = round_up(each, 4);
  const auto count = static_cast<double>(std::max<int64_t>(each * x.columns(), 1));
  Strided outer = measure(call, by_matrix, sums, sums ? count : range, coding.least_outer());
  outer.shape = by_matrix.shape, outer.strides = {1, 0};
  return outer;
}

}  // namespace

int64_t columns_in(Format format, int64_t elements) {
  return elements * (8 / traits(format).code.bits);
}

Coded read_coded(Call& call, const std::string& name, const QuantizedView& given,
                 const Coding& coding) {
  const Format format = coding.format;
  const std::string of_scales = name + "_scales";
  const Strided codes = read_codes(call, name, given.codes, traits(format).code);
  Coded coded{format, columns_in(format, codes.columns()), codes, coding.group};
  const bool is_weight = coding.matrix_rows.has_value();
  const int64_t matrices = is_weight && given.codes.shape.size() == 3 ? given.codes.shape[0] : 1;
  const auto outer = [&](const std::string& called, const TensorView& scales) {
    const std::optional<Strided> found =
        as_outer(call, called, scales, given.codes, codes, matrices);
    if (!found) {
      call.expect_shape(called, scales, with_columns(given.codes, 1),
                        "or one element for each matrix");
    }
    return *found;
  };
  if (given.extra && format != Format::Int4 && format != Format::Nvfp4)
    call.refuse(fmt::format("in {}, `{}` has only codes and scales", traits(format).name, name));

  if (traits(format).code == e4m3) {
    coded.group = kScaleGroup;
    const Shape by_row = with_columns(given.codes, pieces(coded.columns, kScaleGroup));
    Shape by_block = by_row;
    if (is_weight) by_block.end()[-2] = pieces(*coding.matrix_rows, kScaleGroup);
    if (has_shape(given.scales, by_block) || has_shape(given.scales, by_row)) {
      coded.group_rows = is_weight && has_shape(given.scales, by_block) ? kScaleGroup : 1;
      coded.scales = call.matrix(of_scales, given.scales, std::array{f32, e8m0});
    } else if (auto found = as_outer(call, of_scales, given.scales, given.codes, codes, matrices)) {
      coded.outer = *found;
      coded.group_rows = has_shape(given.scales, with_columns(given.codes, 1)) ? 1 : kScaleGroup;
    } else {
      call.expect_shape(of_scales, given.scales, by_block,
                        (is_weight ? fmt::format("for blocks of 128 x 128, or ({}) for 1 x 128",
                                                 fmt::join(by_row, ", "))
                                   : "one for each 128 of a row") +
                            ", or one for each row or matrix");
    }
    return coded;
  }
  if (coded.group == 0) {
    coded.outer = outer(of_scales, given.scales);
    return coded;
  }

  const Shape by_group = with_columns(given.codes, pieces(coded.columns, coded.group));
  const auto of_groups = [&](const std::string& called, TensorView tensor,
                             std::span<const Type> types) {
    if (tensor.type == u8 && types[0] == e8m0) tensor.type = e8m0;
    const bool is_by_row =
        format == Format::Int4 && has_shape(tensor, with_columns(given.codes, 1));
    if (!is_by_row)
      call.expect_shape(called, tensor, by_group, fmt::format("for groups of {}", coded.group));
    Strided matrix = call.matrix(called, tensor, types);
    if (is_by_row) matrix.shape[1] = by_group.back(), matrix.strides[1] = 0;
    return matrix;
  };
  coded.scales = format == Format::Int4
                     ? of_groups(of_scales, given.scales, std::array{bf16, f16})
                     : of_groups(of_scales, given.scales, std::array{coding.scale_type(f32)});
  if (format == Format::Nvfp4) {
    if (!given.extra) call.refuse(fmt::format("in nvfp4, `{}` needs its outer scale too", name));
    coded.outer = outer(name + "_outer", *given.extra);
  } else if (given.extra) {
    coded.zeros = of_groups(name + "_zeros", *given.extra, std::array{i8});
  }
  return coded;
}

Coded allocate_coded(Call& call, const Coding& coding, Type input, int64_t rows, int64_t columns) {
  const Format format = coding.format;
  const Type code = format == Format::Ternary ? i8 : traits(format).code;
  check_pairs(call, format, columns);
  const int64_t each = std::max<int64_t>(coding.matrix_rows.value_or(rows), 1);
  const Type element = coding.decoded.value_or(code);
  Coded coded{format, columns,
              element.bits == 4 ? call.workspace(u8, rows, columns / 2)
                                : call.workspace(element, rows, columns),
              coding.group};
  if (coding.has_outer_by_row())
    coded.outer =
        coding.matrix_rows ? call.workspace(f32, rows / each, each) : call.workspace(f32, 1, rows);
  if (format == Format::Fp8Tensor) coded.group_rows = kScaleGroup;
  if (coding.group == 0 || coding.decoded) return coded;
  const int64_t groups = pieces(columns, coding.group);
  if (format != Format::Fp8Block) {
    coded.scales = call.workspace(coding.scale_type(input), rows, groups);
  } else if (coding.matrix_rows) {
    coded.group_rows = kScaleGroup;
    coded.scales = call.workspace(f32, rows / each * pieces(each, kScaleGroup), groups);
  } else {  // Each group's scales lie together, as TMA wants them.
    coded.scales = call.workspace(f32, groups, round_up(rows, 4)).transposed();
    coded.scales.shape[0] = rows;
  }
  if (format == Format::Int4) coded.zeros = call.workspace(i8, rows, groups);
  return coded;
}

Strided requested_scales(const Coded& coded) {
  if (coded.outer.is_absent()) return coded.scales;
  return dense_matrix(coded.outer.data, f32, coded.outer.device, coded.codes.rows(), 1);
}

Strided measure(Call& call, const Strided& x, bool sums, double divisor, double least) {
  const Strided sizes = call.workspace(f32, 1, x.rows());
  if (x.rows() > 0) call.launch(MeasureRecipe{x.type, sums}, {x, sizes.flat(), divisor, least});
  return sizes;
}

Coded encode(Call& call, const Strided& x, const Coding& coding, const Strided& live_rows) {
  Coded coded = allocate_coded(call, coding, x.type, x.rows(), x.columns());
  if (x.columns() == 0 && coding.has_outer_by_row()) call.clear(coded.outer.flat());
  if (const std::optional<Request> request = coding.request(x.columns())) {
    const Strided scales = requested_scales(coded);
    // No block of rows may straddle two matrices.
    const int64_t rows = coded.group_rows > 1 ? *coding.matrix_rows : x.rows();
    const int64_t blocks = pieces(rows, coded.group_rows);
    for (int64_t i = 0; i * rows < x.rows(); ++i) {
      quantize_into(call, request->scheme, request->least_amax, x.some_rows(i * rows, rows),
                    coded.codes.some_rows(i * rows, rows), scales.some_rows(i * blocks, blocks));
    }
    return coded;
  }
  if (coding.has_outer_by_row()) {
    TILE_CHECK(coding.format == Format::Nvfp4 && coding.decoded == bf16);
    if (!x.is_empty()) {
      call.launch(RoundToNvfp4Recipe{x.type, x.columns(), !live_rows.is_absent()},
                  {x, coded.codes, coded.outer.flat(), coding.least_outer(), live_rows.flat()});
    }
    return coded;
  }
  int64_t sharers = 1;
  if (traits(coding.format).outer_range > 0) {
    coded.outer = outer_scales(call, x, coding);
    sharers = coded.outer.columns();
  }
  if (x.is_empty()) return coded;
  call.launch(
      EncodeRecipe{coding.format, x.type, coding.scale_type(x.type),
                   coding.group > 0 ? coding.group : kScaleGroup, coding.decoded,
                   !live_rows.is_absent()},
      {x, coded.codes, coded.scales, coded.zeros, coded.outer.flat(), sharers, live_rows.flat()});
  return coded;
}

Strided decode(Call& call, const Coded& coded, Type to) {
  if (coded.codes.type == to) return coded.codes;
  const Strided result = call.workspace(to, coded.codes.rows(), coded.columns);
  if (result.is_empty()) return result;
  const Strided& scales = coded.scales;
  const Strided& zeros = coded.zeros;
  call.launch(DecodeRecipe{traits(coded.format).code, scales.maybe_type(), !zeros.is_absent(),
                           coded.group, to},
              {call.dense(coded.codes), scales.flat(), scales.strides[0], scales.strides[1],
               zeros.flat(), zeros.strides[0], zeros.strides[1], result});
  return result;
}

Strided as_bytes(Call& call, const Strided& integers, Type type, bool transposes) {
  const Format format = type == i4 ? Format::Int4 : Format::Int8;
  const int64_t columns = columns_in(format, integers.columns());
  if (!transposes) return type == i4 ? decode(call, {format, columns, integers}, i8) : integers;
  const Strided result = call.workspace(i8, columns, integers.rows());
  if (!result.is_empty()) call.launch(TransposeRecipe{type}, {call.dense(integers), result});
  return result;
}

}  // namespace tilewright::ops
