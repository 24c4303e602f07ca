#include "ops/formats/weight.h"

#include <fmt/format.h>

#include "ops/gguf/panels.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

/// With its extents, and nothing else yet.
Matrices outline(const Checker& call, const std::string& name, const Weight& weight) {
  if (weight.extra && !weight.scales) call.refuse(fmt::format("`{}` lacks its scales", name));
  const std::span<const int64_t> shape = weight.values.shape;
  if (shape.size() != 2 && shape.size() != 3) {
    call.refuse(fmt::format("`{}` must be N x K, or E x N x K for experts, but has {} dimensions",
                            name, shape.size()));
  }
  return {.experts = shape.size() == 3 ? std::optional(shape[0]) : std::nullopt,
          .rows = shape[shape.size() - 2],
          .columns = shape.back()};
}

/// FP8 has a scale for each block, even if they are all the same.
void take_fp8(Call& call, const Coded& coded, Matrices& into) {
  into.values = coded.codes;
  into.block_scales = coded.scales;
  into.block_rows = coded.group_rows;
  if (!coded.scales.is_absent()) return;
  const Strided& outer = coded.outer;
  const Shape shape{outer.rows(), pieces(into.rows, into.block_rows),
                    pieces(into.columns, kScaleGroup)};
  const Shape strides{outer.strides[0], outer.strides[1], 0};
  into.block_scales = call.matrix(
      "weight_scales", {outer.data, f32, shape, strides.data(), outer.device}, std::array{f32});
}

/// Its three tensors, each as a dense matrix.
std::array<Strided, 3> read_prepared(Call& call, const std::string& name, const Weight& weight,
                                     Matrices& w) {
  const Format format = read_format(call, name + ".format", weight.format);
  if (!weight.scales || weight.scales->shape.size() != weight.values.shape.size())
    call.refuse(fmt::format("the scales of `{}` are not those of a prepared weight", name));
  call.expect_within(name + ".columns", weight.columns, 0, kLongestSide);
  w.format = format, w.columns = weight.columns;
  const int64_t scale_rows = weight.scales->shape.end()[-2];
  const int group = group_of(format, w.columns, scale_rows);
  const Type scale = Woven{format}.stored(Coding{format}.scale_type(weight.scales->type));
  w.block_rows = scale_rows == pieces(w.rows, kScaleGroup) ? kScaleGroup : 1;
  if (Woven::suits(format)) w.woven = Woven{format, scale, group};

  const PreparedLayout layout(format, with_columns(weight.values, w.columns), scale, group,
                              w.block_rows);
  const std::array given{MaybeTensor(weight.values), weight.scales, weight.extra};
  const std::array suffixes{".codes", ".scales", ".extra"};
  std::array<Strided, 3> parts;
  w.are_settled = true;
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& [type, shape] = layout.parts[i];
    const std::string called = name + suffixes[i];
    if (shape == Shape{0}) continue;
    if (!given[i]) call.refuse(fmt::format("`{}` is missing", called));
    call.expect_shape(called, *given[i], shape, "as `prepare_weight` gave it");
    parts[i] = call.dense(call.matrix(called, *given[i], std::array{type}));
    w.are_settled &= parts[i].data == given[i]->data;
  }
  return parts;
}

/// From rows of groups to groups of padded rows, for each matrix.
void transpose_groups(Call& call, const Strided& groups, const Array& to) {
  const Strided target = as_matrix(to);
  call.clear(target);
  if (groups.is_absent() || groups.is_empty()) return;
  const int64_t matrices = target.rows() / groups.columns();
  const int64_t padded = target.columns();
  call.scatter(call.dense(groups), {to.data,
                                    to.type,
                                    to.device,
                                    3,
                                    {matrices, groups.rows() / matrices, groups.columns()},
                                    {groups.columns() * padded, 1, padded}});
}

void fill(Call& call, const Strided& from, const Array& to) {
  const Strided target = as_matrix(to);
  if (target.is_empty()) return;
  if (from.type == to.type && from.is_dense()) return call.copy(from, target);
  call.gather(from, target);
}

void weave(Call& call, Coded coded, const PreparedWeight& to) {
  const Format format = coded.format;
  const Strided given = coded.scales;
  // Half of a row's largest scale, and at least 1, so that no stored scale is over 2.
  if (format == Format::Mxfp4) coded.outer = measure(call, call.rows(given), false, 2, 1);
  if (traits(format).code == e2m1)
    coded.scales = call.workspace(to.scales.type, given.rows(), given.columns());
  if (!coded.codes.is_empty()) {
    const auto bits = static_cast<int>(8 * coded.codes.columns() / coded.columns);
    const auto of_e2m1 = [&](const Strided& part) {
      return traits(format).code == e2m1 ? part : Strided();
    };
    call.launch(WeaveRecipe{{.format = format, .group = coded.group}, bits},
                {coded.codes.as(u8), as_matrix(to.codes).as(u32), of_e2m1(given).flat(),
                 given.strides[0], given.strides[1],
                 format == Format::Mxfp4 ? coded.outer.flat() : Strided(), of_e2m1(coded.scales)});
  }
  if (coded.group == 0) return fill(call, coded.outer, to.scales);
  transpose_groups(call, coded.scales, to.scales);
  format == Format::Int4 ? transpose_groups(call, coded.zeros, to.extra)
                         : fill(call, coded.outer, to.extra);
}

/// It ends with a copy, which lets no later kernel start early.
template <class Fill>
PreparedWeight prepare(Call& call, Format format, int64_t columns, const PreparedLayout& layout,
                       Fill fill_in) {
  const auto make = [&](int i) { return call.output(layout.parts[i].type, layout.parts[i].shape); };
  PreparedWeight weight{std::string(traits(format).name), columns, make(0), make(1), make(2)};
  fill_in(weight);
  const Strided scratch = call.workspace(u8, 2, 16);
  call.clear(scratch);
  call.copy(scratch.some_rows(0, 1), scratch.some_rows(1, 1));
  return weight;
}

PreparedWeight copy_prepared(Call& call, const Weight& weight, Matrices w) {
  const std::array<Strided, 3> parts = read_prepared(call, "weight", weight, w);
  const PreparedLayout layout(*w.format, with_columns(weight.values, w.columns), parts[1].type,
                              w.woven ? w.woven->group : 0, w.block_rows);
  return prepare(call, *w.format, w.columns, layout, [&](const PreparedWeight& to) {
    fill(call, parts[0], to.codes);
    fill(call, parts[1], to.scales);
    fill(call, parts[2], to.extra);
  });
}

}  // namespace

PreparedLayout::PreparedLayout(Format format, const Shape& shape, Type scale, int group,
                               int group_rows) {
  const int64_t n = shape[shape.size() - 2];
  const int64_t k = shape.back();
  const auto each = [&](Type type, int64_t rows, int64_t columns) {
    Part part{type, shape};
    part.shape[shape.size() - 2] = rows, part.shape.back() = columns;
    return part;
  };
  const Type code = traits(format).code;
  const Part outer = each(f32, n, 1);
  parts = {each(code, n, k), outer, {f32, {0}}};
  if (code == e4m3) parts[1] = each(f32, pieces(n, group_rows), pieces(k, kScaleGroup));
  if (Woven::suits(format)) parts[0] = each(i32, n, Woven{format}.words(k));
  if (code.bits != 4) return;
  parts[1] = each(Woven{format}.stored(scale), pieces(k, group), round_up(n, Woven::kPadding));
  parts[2] = format == Format::Int4 ? Part{i8, parts[1].shape} : outer;
}

int group_of(Format format, int64_t columns, int64_t groups) {
  int group = traits(format).group;
  while (format == Format::Int4 && group > 32 && pieces(columns, group) < groups) group /= 2;
  return group;
}

Matrices read_weight(Call& call, const std::string& name, const Weight& weight) {
  if (block_format(call, weight.format) != nullptr)
    call.refuse(
        fmt::format("`{}` is a GGUF weight, which only `linear` and `embedding` take", name));
  Matrices w = outline(call, name, weight);
  if (!weight.scales) {
    w.values = call.rows(name, weight.values, std::array{bf16, f16});
    return w;
  }
  if (weight.format.empty()) {
    if (weight.values.type != e4m3) {
      call.refuse(
          fmt::format("`{}` has codes of {}, and all but FP8 must come from "
                      "`prepare_weight`",
                      name, weight.values.type.name()));
    }
    const Coded coded = read_coded(call, name, {weight.values, *weight.scales, weight.extra},
                                   {Format::Fp8Block, w.rows});
    w.format = coded.scales.is_absent() ? Format::Fp8Row : Format::Fp8Block;
    take_fp8(call, coded, w);
    return w;
  }

  const auto [codes, scales, extra] = read_prepared(call, name, weight, w);
  const auto by_expert = [&](Strided part) {
    const int64_t groups = pieces(w.columns, w.woven->group);
    const int64_t padded = part.columns();
    part.rank = 3;
    part.shape = {w.experts.value_or(1), groups, padded},
    part.strides = {groups * padded, padded, 1};
    return part;
  };
  w.values = w.woven ? codes.as(u32) : codes;
  if (codes.type == e4m3) {
    w.block_scales = scales;
  } else if (traits(*w.format).group == 0) {
    w.factors = scales.flat();
  } else {
    w.scales = by_expert(scales);
    w.format == Format::Int4 ? w.zeros = by_expert(extra) : w.factors = extra.flat();
  }
  return w;
}

PreparedWeight prepare_weight(const Weight& weight, std::string_view name,
                              const PrepareOptions& options, const LaunchOptions& launch,
                              const Loc& loc) {
  Call call("prepare_weight", weight.values, launch, loc, Call::Always);
  if (!weight.format.empty()) {
    call.choose("format", name, {weight.format});
    if (options.group) call.refuse("a prepared weight keeps its `group`");
  }
  if (const BlockFormat* blocks = block_format(call, name)) {
    if (options.group) call.refuse("only int4 takes a `group`");
    return prepare_panels(call, *blocks, weight);
  }
  Matrices w = outline(call, "weight", weight);
  const Format format = read_format(call, "format", name);
  if (!weight.format.empty()) return copy_prepared(call, weight, w);
  Coding coding{format, w.rows};
  if (const int64_t group = options.group.value_or(coding.group); group != coding.group) {
    if (format != Format::Int4) call.refuse("only int4 takes a `group`");
    if (group != 32 && group != 64)
      call.refuse(fmt::format("`group` must be 32, 64 or 128, but is {}", group));
    coding.group = static_cast<int>(group);
  }
  if (!weight.scales && weight.values.type.total_bits() == 8)
    call.refuse("a weight of codes needs its scales: give it as a pair");
  const Coded coded =
      weight.scales
          ? read_coded(call, "weight", {weight.values, *weight.scales, weight.extra}, coding)
          : encode(call, call.rows("weight", weight.values, kFloats), coding);
  w.columns = coded.columns;
  if (traits(format).code == e4m3) take_fp8(call, coded, w);

  const PreparedLayout layout(format, with_columns(weight.values, w.columns), coded.scales.type,
                              coded.group, w.block_rows);
  return prepare(call, format, w.columns, layout, [&](const PreparedWeight& to) {
    if (Woven::suits(format)) return weave(call, coded, to);
    fill(call, coded.codes, to.codes);
    fill(call, traits(format).code == e4m3 ? w.block_scales : coded.outer, to.scales);
  });
}

}  // namespace tilewright::ops
