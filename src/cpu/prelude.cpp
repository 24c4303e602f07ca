#include "cpu/prelude.h"

#include <algorithm>
#include <sstream>

#include "cpu/primitives.h"
#include "support/check.h"

namespace tilewright::cpu {
namespace {

constexpr std::string_view kOpening = R"(#if __GNUC__ >= 12
// Given each loop's registers apart, the sums of a micro-kernel get moved and spilled.
#pragma GCC optimize("ira-region=one")
#endif
#ifdef __clang__
// It has no pragma by which exported code could turn strict aliasing off.
#define tw_aliased __attribute__((may_alias))
#else
#define tw_aliased
#endif
typedef signed char i8;
typedef unsigned char u8;
typedef short i16 tw_aliased;
typedef unsigned short u16 tw_aliased;
typedef int i32 tw_aliased;
typedef unsigned u32 tw_aliased;
typedef long long i64 tw_aliased;
typedef unsigned long long u64 tw_aliased;
typedef float f32 tw_aliased;
typedef double f64 tw_aliased;
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define RARELY(x) __builtin_expect(x, 0)
#define AT(T, n) (*(T(*)[n])((T*)p + at))
#define VECTOR_AT(T, V) (((struct __attribute__((packed)) { V lanes; }*)((T*)p + at))->lanes)
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(Places, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Places, a, b, ...) __builtin_shuffle(a, b, (Places){__VA_ARGS__})
#endif
)";

/// `tw_max_f32x16`, taken apart.
struct Request {
  std::string function, element;
  int lanes = 1;

  explicit Request(const std::string& name) {
    const size_t last = name.rfind('_');
    function = name.substr(3, last - 3);
    const size_t cross = name.find('x', last);
    element = name.substr(last + 1, cross - last - 1);
    if (cross != std::string::npos) lanes = std::stoi(name.substr(cross + 1));
  }

  bool is_wide() const { return element.ends_with("64"); }

  bool suits(const Primitive& primitive, Cpu cpu) const {
    const bool fits = lanes > 1 && lanes * (is_wide() ? 2 : 1) <= cpu.lanes();
    const auto lists = [&](const std::string& type) {
      return format(" {} ", primitive.types).find(format(" {} ", type)) != std::string::npos;
    };
    const std::array has_shape{true, lanes == 1, lanes > 1, fits};
    return (primitive.name.empty() || primitive.name == function) && has_shape[primitive.shape] &&
           cpu.has(primitive.needs) &&
           (primitive.types.empty() || lists(element) || lists(fill("@$")));
  }

  std::string fill(std::string_view text) const {
    std::string out;
    for (size_t i = 0; i < text.size(); ++i) {
      const std::string_view rest = text.substr(i);
      if (rest.starts_with("$$")) {
        out += text[i++];
      } else if (rest[0] == '$') {
        out += lanes > 1 ? format("x{}", lanes) : "";
      } else if (rest[0] == '@' || rest[0] == '~') {
        out += rest[0] == '@' || is_wide() || element.ends_with("32") ? element : "u32";
      } else if (rest[0] == '#') {
        out += std::to_string(lanes);
      } else if (rest.starts_with("?\\")) {
        out += function;
      } else if (rest.starts_with("\\(")) {
        out += element == "f32" ? "f" : "";
      } else if (rest[0] == '`') {
        for (int lane = 0; lane < lanes; ++lane) out += lane > 0 ? ", x" : "x";
      } else {
        out += rest[0];
      }
    }
    return out;
  }
};

const Primitive* find(const Request& request, Cpu cpu) {
  for (const std::span<const Primitive> table :
       {wasm_primitives(), dot_primitives(), primitives()}) {
    const auto suits = [&](const Primitive& p) { return request.suits(p, cpu); };
    if (const auto found = std::ranges::find_if(table, suits); found != table.end()) return &*found;
  }
  return nullptr;
}

/// A body that calls the scalar function for each lane.
std::string for_each_lane(const Request& request, std::string_view signature) {
  const size_t open = signature.find('(');
  std::istringstream parameters{
      std::string(signature.substr(open + 1, signature.size() - open - 2))};
  std::string arguments;
  for (std::string one; std::getline(parameters, one, ',');)
    arguments += format("{}{}[i]", arguments.empty() ? "" : ", ", one.substr(one.rfind(' ') + 1));
  return format("{} r; for (int i = 0; i < #; ++i) r[i] = tw_{}_@({}); return r;",
                signature.substr(0, open), request.function, arguments);
}

}  // namespace

Type held_as(Type type) {
  if (type.bits >= 32) return type.kind == Type::TFloat ? f32.with_lanes(type.lanes) : type;
  return (type.is_bool() || type.is_signed_integer() ? i32 : u32).with_lanes(type.lanes);
}

std::string short_name(Type type) {
  constexpr std::array kKinds{"u", "i", "u", "f", "bf", "f", "e4m3", "e5m2", "e8m0", "e2m1"};
  return format("{}{}{}", kKinds[type.kind],
                type.kind < Type::E4M3 ? std::to_string(type.bits) : "",
                type.lanes > 1 ? format("x{}", type.lanes) : "");
}

std::string Prelude::type(Type type) {
  if (type.lanes > 1) widths_.insert(type.lanes);
  return short_name(held_as(type));
}

std::string Prelude::use(std::string_view function, Type type) {
  if (type.lanes > 1) widths_.insert(type.lanes);
  std::string name = format("tw_{}_{}", function, short_name(type));
  define(name);
  return name;
}

void Prelude::define(const std::string& name) {
  if (!defined_.insert(name).second) return;
  const Request request(name);
  const Primitive* primitive = find(request, cpu_);
  const bool by_lanes = primitive == nullptr;
  if (by_lanes)
    primitive = find(Request(format("tw_{}_{}", request.function, request.element)), cpu_);
  if (primitive == nullptr) internal_error(format("the prelude lacks `{}`", name));
  const std::string body =
      request.fill(by_lanes ? for_each_lane(request, primitive->signature) : primitive->body);

  for (size_t at = body.find("tw_"); at != std::string::npos; at = body.find("tw_", at + 1))
    define(body.substr(at, body.find('(', at) - at));
  std::string signature = request.fill(primitive->signature);
  signature.insert(signature.find('('), " " + name);
  text_ +=
      format("{} {} {{\n", by_lanes || request.function.ends_with("slowly") ? "OUTLINE" : "INLINE",
             signature);
  std::istringstream lines(body);
  for (std::string line; std::getline(lines, line);) text_ += format("  {}\n", line);
  text_ += "}\n";
}

std::string Prelude::text() const {
  std::string text(kOpening);
  for (const int lanes : widths_) {
    for (const Type element : {u8, u16, i32, u32, i64, u64, f32, f64}) {
      text += format("typedef {} {} __attribute__((vector_size({})));\n", short_name(element),
                     short_name(element.with_lanes(lanes)), element.bytes() * lanes);
    }
  }
  return text + "\n" + text_;
}

}  // namespace tilewright::cpu
