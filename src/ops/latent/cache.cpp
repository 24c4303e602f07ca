#include "ops/latent/cache.h"

namespace tilewright::ops {
namespace {

Tensor declare_memory(KernelBuilder& kernel, const std::string& name, Type type) {
  return kernel.input(name, type, {kernel.dynamic(name + "_span", i64)});
}

}  // namespace

std::optional<RowFormat> RowFormat::of_bytes(int64_t bytes) {
  if (bytes == 656) return RowFormat{576, 512, 128, f32, true, 16};
  if (bytes == 584) return RowFormat{512, 448, 64, e8m0, false, 8};
  return std::nullopt;
}

Cache::Cache(KernelBuilder& kernel, const std::string& name, const CacheForm& form)
    : form(form),
      pages(kernel.scalar(name + "_pages", i32)),
      rows(kernel.scalar(name + "_rows", i32)),
      floats_(declare_memory(kernel, name, form.floats)),
      codes_(declare_memory(kernel, name + "_codes", e4m3)),
      scales_(declare_memory(kernel, name + "_scales", form.format.scale)),
      by_page_(kernel.scalar(name + "_by_page", i64)),
      by_row_(kernel.scalar(name + "_by_row", i32)),
      by_group_(kernel.scalar(name + "_by_group", i64)) {}

Expr Cache::start(const Expr& page, const Expr& group) const {
  return page * by_page_ + group * by_group_;
}

Cache::Row Cache::row(const Expr& is_valid, const Expr& start, const Expr& index) const {
  const RowFormat& format = form.format;
  const Expr valid = let("is_valid", is_valid);
  const Expr offset = computed_once("offset", select(valid, start + cast(i64, index) * by_row_, 0));
  const auto in_scales = [&](const Expr& grains) {
    return grains * std::max(form.grain / format.scale.bytes(), 1);
  };
  const Expr scales = format.has_scales_inside
                          ? in_scales(offset) + format.coded / format.scale.bytes()
                          : in_scales(select(valid, start, 0)) +
                                int64_t{form.page} * format.row_bytes() +
                                select(valid, index, 0) * format.scale_bytes;
  return {valid, offset, let("scales_offset", scales)};
}

Cache::Row Cache::numbered_row(const Expr& number) const {
  const Expr own = cast(u32, number);
  const Expr page = cast(u32, form.page);
  return row(own < cast(u32, rows), start(cast(i32, own / page)), cast(i32, own % page));
}

Element Cache::at(const Tensor& memory, const Expr& offset, const Expr& rest, int count) const {
  assume(offset + rest >= 0 && offset + rest + count <= memory.shape()[0]);
  return memory(offset + rest);
}

Element Cache::code(const Row& row, const Expr& column, int count) const {
  return at(codes_, row.offset * form.grain, column, count);
}

Element Cache::scale(const Row& row, const Expr& group, int count) const {
  return at(scales_, row.scales_offset, group, count);
}

Element Cache::uncoded(const Row& row, const Expr& column, int count) const {
  return at(floats_, row.offset * (form.grain / 2),
            column + (form.format.floats_offset_bytes() / 2 - form.format.coded), count);
}

Expr Cache::decoded(const Expr& code, const Expr& scale) const {
  if (form.format.group == 0) return cast(form.floats, code);
  return cast(form.floats, cast(f32, code) * cast(f32, scale));
}

}  // namespace tilewright::ops
