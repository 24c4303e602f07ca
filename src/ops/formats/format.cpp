#include "ops/formats/format.h"

#include <algorithm>

namespace tilewright::ops {

const Traits& traits(Format format) {
  static constexpr std::array kTraits{Traits{"fp8_block", e4m3, kScaleGroup, 0, 1e-4},
                                      Traits{"fp8_tensor", e4m3, 0, 448, 1e-4},
                                      Traits{"fp8_row", e4m3, 0, 448, 1e-4},
                                      Traits{"int8", i8, 0, 127, 1e-4},
                                      Traits{"ternary", {Type::Int, 2}, 0, 1, 1e-5},
                                      Traits{"int4", i4, 128, 0, 0},
                                      Traits{"mxfp4", e2m1, 32, 0, 0},
                                      Traits{"nvfp4", e2m1, 16, 448 * 6, 0}};
  return kTraits.at(static_cast<size_t>(format));
}

Format read_format(const Checker& call, std::string_view parameter, std::string_view name,
                   std::span<const Format> allowed) {
  const auto found =
      std::ranges::find(allowed, name, [](Format format) { return traits(format).name; });
  if (found != allowed.end()) return *found;
  std::vector<std::string_view> names;
  for (const Format format : allowed) names.push_back(traits(format).name);
  return allowed[call.choose(parameter, name, names)];
}

bool Coding::has_outer_by_row() const {
  return format == Format::Fp8Row || format == Format::Int8 ||
         (format == Format::Nvfp4 && !matrix_rows);
}

std::optional<Request> Coding::request(int64_t columns) const {
  Scheme scheme{.code = traits(format).code, .decoded = decoded};
  if (format == Format::Fp8Block) {
    scheme.group_rows = matrix_rows ? kScaleGroup : 1;
  } else if (format == Format::Mxfp4) {
    scheme.scale = e8m0, scheme.group = group;
  } else if (format == Format::Fp8Row || format == Format::Int8) {
    scheme.power_of_two = false, scheme.group = std::max<int64_t>(columns, 1);
  } else {
    return std::nullopt;
  }
  return Request{scheme, scheme.least_amax(amax_floor.value_or(traits(format).floor))};
}

double Coding::least_outer() const {
  const Traits& own = traits(format);
  return std::clamp(amax_floor.value_or(own.floor) / own.outer_range, 0x1p-100, 0x1p100);
}

Type Coding::scale_type(Type input) const {
  if (format == Format::Int4) return input == f16 ? f16 : bf16;
  return format == Format::Nvfp4 ? e4m3 : (format == Format::Mxfp4 ? e8m0 : f32);
}

}  // namespace tilewright::ops
