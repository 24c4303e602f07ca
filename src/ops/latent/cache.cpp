#include "ops/latent/cache.h"

namespace tilewright::ops {
namespace {

Tensor declare_memory(KernelBuilder& kernel, const std::string& name, Type type, int columns,
                      int grain) {
  return kernel.input(name, type, {kernel.dynamic(name + "_starts", i64), std::max(columns, 1)},
                      {std::max(grain / type.bytes(), 1), 1});
}

/// So that no index, however wrong, gives a negative offset.
Expr as_count(const Expr& number) { return cast(i64, cast(u32, number)); }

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
      floats_(declare_memory(kernel, name, form.floats, form.format.dim - form.format.coded,
                             form.grain)),
      codes_(declare_memory(kernel, name + "_codes", e4m3, form.format.coded, form.grain)),
      scales_(declare_memory(kernel, name + "_scales", form.format.scale,
                             form.format.scale_bytes / form.format.scale.bytes(),
                             form.scales_grain())),
      by_page_(kernel.scalar(name + "_by_page", i64)),
      by_row_(kernel.scalar(name + "_by_row", i32)),
      by_group_(kernel.scalar(name + "_by_group", i64)) {}

Expr Cache::start(const Expr& page, const Expr& group) const {
  return as_count(page) * by_page_ + group * by_group_;
}

Cache::Row Cache::row(const Expr& is_valid, const Expr& start, const Expr& index) const {
  const auto named = [](const Expr& value) {
    const Expr offset = computed_once("offset", value);
    assume(offset >= 0);
    return offset;
  };
  const Expr own = as_count(index);
  Row row{named(start + own * as_count(by_row_)), {}, let("is_valid", is_valid)};
  const int grain = form.scales_grain();
  row.scales_offset =
      form.format.has_scales_inside
          ? row.offset
          : named(start * (form.grain / grain) + own * (form.format.scale_bytes / grain));
  return row;
}

Cache::Row Cache::numbered_row(const Expr& number) const {
  const Expr own = cast(u32, number);
  const Expr page = cast(u32, form.page);
  return row(own < cast(u32, rows), start(cast(i32, own / page)), cast(i32, own % page));
}

Expr Cache::decoded(const Expr& code, const Expr& scale) const {
  if (form.format.group == 0) return cast(form.floats, code);
  return cast(form.floats, cast(f32, code) * cast(f32, scale));
}

}  // namespace tilewright::ops
