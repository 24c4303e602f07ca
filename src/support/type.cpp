#include "tilewright/type.h"

#include <array>
#include <utility>

#include "support/check.h"

namespace tilewright {
namespace {

constexpr auto kNames = std::to_array<std::pair<std::string_view, Type>>({
    {"bool", boolean},
    {"int4", i4},
    {"int8", i8},
    {"int16", i16},
    {"int32", i32},
    {"int64", i64},
    {"uint4", {Type::UInt, 4}},
    {"uint8", u8},
    {"uint16", u16},
    {"uint32", u32},
    {"uint64", u64},
    {"float16", f16},
    {"bfloat16", bf16},
    {"float32", f32},
    {"tfloat32", tf32},
    {"float64", f64},
    {"float8_e4m3fn", e4m3},
    {"float8_e4m3", e4m3},
    {"float8_e5m2", e5m2},
    {"float8_e8m0fnu", e8m0},
    {"float4_e2m1fn", e2m1},
});

}  // namespace

std::string Type::name() const {
  for (const auto& [text, type] : kNames) {
    if (type == scalar()) return lanes == 1 ? std::string(text) : format("{}x{}", text, int{lanes});
  }
  internal_error("a type with no name");
}

std::optional<Type> Type::parse(std::string_view name) {
  for (const auto& [text, type] : kNames) {
    if (!name.starts_with(text)) continue;
    if (name == text) return type;
    for (const int lanes : {2, 4, 8, 16}) {
      if (name.substr(text.size()) == format("x{}", lanes)) return type.with_lanes(lanes);
    }
  }
  return std::nullopt;
}

}  // namespace tilewright
