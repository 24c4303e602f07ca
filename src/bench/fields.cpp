#include "bench/fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <sstream>

namespace tilewright::bench {
namespace {

/// The usual name, and then the others.
constexpr std::string_view kDtypes[] = {
    " bf16 bfloat16 ",
    " fp16 float16 f16 half ",
    " fp32 float32 f32 float ",
    " e4m3 fp8 float8 f8 e4m3fn fp8e4m3 fp8e4m3fn float8e4m3 float8e4m3fn f8e4m3 ",
    " e5m2 fp8e5m2 float8e5m2 f8e5m2 ",
    " e2m1 fp4 float4 f4 fp4e2m1 float4e2m1fn float4e2m1fnx2 ",
    " ue8m0 e8m0 float8e8m0fnu ",
    " int8 i8 ",
    " uint8 u8 ",
    " int32 i32 ",
    " int4 i4 ",
    " nvfp4 ",
    " mxfp4 "};
constexpr std::pair<std::string_view, Type> kTypes[] = {
    {"bf16", bf16},  {"fp16", f16}, {"fp32", f32}, {"e4m3", e4m3}, {"e5m2", e5m2}, {"e2m1", e2m1},
    {"ue8m0", e8m0}, {"int8", i8},  {"int4", i4},  {"uint8", u8},  {"int32", i32}};
constexpr auto kFills =
    std::to_array<std::string_view>({"normal", "powers", "scales", "below", "every_bf16",
                                     "boundaries", "exactly", "uniform", "zipf", "single_hot"});
/// Up to here, a `double` holds every integer.
constexpr double kLargestInteger = 0x1p53;

/// What a string says, if it is itself a number, a flag or a list.
Json unquoted(const Json& value) {
  if (!value.is_string() || value.get_ref<const std::string&>().size() > 100) return value;
  const Json inner = Json::parse(folded(value.get<std::string>()), nullptr, false);
  return inner.is_discarded() ? value : inner;
}

std::optional<int64_t> as_integer(const Json& value) {
  const Json number = unquoted(value);
  if (!number.is_number()) return std::nullopt;
  const auto x = number.get<double>();
  if (x != std::floor(x) || std::abs(x) >= kLargestInteger) return std::nullopt;
  return static_cast<int64_t>(x);
}

}  // namespace

std::string folded(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  std::string lower(text.substr(0, text.find_last_not_of(kSpace) + 1));
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

std::string usual_dtype(std::string_view name) {
  std::string bare = folded(name);
  bare.erase(0, bare.rfind('.') + 1);  // `torch.`, `np.`
  std::erase_if(bare, [](char c) { return c == '_' || c == '-' || c == ' '; });
  for (const std::string_view names : kDtypes) {
    if (names.find(" " + bare + " ") != std::string_view::npos)
      return std::string(names.substr(1, names.find(' ', 1) - 1));
  }
  return folded(name);
}

std::optional<Type> type_named(std::string_view name) {
  for (const auto& [known, type] : kTypes) {
    if (known == name) return type;
  }
  return std::nullopt;
}

std::string name_of(Type type) {
  for (const auto& [name, known] : kTypes) {
    if (known == type) return std::string(name);
  }
  return type.name();
}

Fields::Fields(Json& object, std::string prefix, std::string reason)
    : object_(object), prefix_(std::move(prefix)), reason_(std::move(reason)) {
  Json renamed = Json::object();
  for (const auto& [key, value] : object.items()) {
    if (!renamed.emplace(folded(key), value).second)
      throw Refusal{reason_, format("`{}{}` is given twice", prefix_, printable(folded(key)))};
  }
  object = std::move(renamed);
}

void Fields::refuse(const std::string& name, std::string_view expected, const char* reason) const {
  throw Refusal{reason != nullptr ? reason : reason_,
                format("`{}{}` must be {}, but is {}", prefix_, name, expected,
                       printable(dump(object_.at(name))))};
}

bool Fields::has(const std::string& name) {
  asked_.insert(name);
  const auto found = object_.find(name);
  return found != object_.end() && !found->is_null();
}

Json& Fields::value(const std::string& name) {
  if (!has(name)) throw Refusal{reason_, format("`{}{}` is missing", prefix_, name)};
  return object_[name];
}

int64_t Fields::integer(const std::string& name, std::optional<int64_t> otherwise) {
  if (otherwise && !has(name)) return *otherwise;
  const std::optional<int64_t> number = as_integer(value(name));
  if (!number) refuse(name, "an integer");
  return value(name) = *number;
}

int64_t Fields::positive(const std::string& name, std::optional<int64_t> otherwise) {
  if (otherwise && !has(name)) return *otherwise;
  const std::optional<int64_t> number = as_integer(value(name));
  if (number) value(name) = *number;
  if (number.value_or(0) < 1) refuse(name, "a positive integer", "invalid_dimensions");
  return *number;
}

std::vector<int64_t> Fields::integers(const std::string& name, size_t count) {
  const Json given = unquoted(value(name));
  std::vector<int64_t> numbers;
  for (const Json& each : given) {
    if (const auto number = as_integer(each)) numbers.push_back(*number);
  }
  if (!given.is_array() || given.size() != count || numbers.size() != count)
    refuse(name, format("a list of {} integers", count));
  value(name) = numbers;
  return numbers;
}

double Fields::real(const std::string& name) {
  const Json number = unquoted(value(name));
  if (!number.is_number()) refuse(name, "a number");
  return value(name) = number.get<double>();
}

bool Fields::flag(const std::string& name, std::optional<bool> otherwise) {
  if (otherwise && !has(name)) return *otherwise;
  const Json given = unquoted(value(name));
  if (!given.is_boolean() && given != 0 && given != 1) refuse(name, "true or false");
  return value(name) = given.is_boolean() ? given.get<bool>() : given == 1;
}

std::string Fields::word(const std::string& name, const char* otherwise) {
  if (otherwise != nullptr && !has(name)) return otherwise;
  if (!value(name).is_string()) refuse(name, "a string");
  return value(name) = folded(value(name).get<std::string>());
}

std::string Fields::choice(const std::string& name, const std::vector<std::string>& choices,
                           const char* otherwise) {
  std::string given = word(name, otherwise);
  if (std::ranges::count(choices, given) == 0)
    refuse(name, format("one of {}", fmt::join(choices, ", ")));
  return given;
}

std::string Fields::dtype(const std::string& name, const char* otherwise) {
  if (otherwise != nullptr && !has(name)) return otherwise;
  std::string usual = usual_dtype(word(name));
  const auto is_it = [&](std::string_view names) { return names.starts_with(" " + usual + " "); };
  if (std::ranges::none_of(kDtypes, is_it))
    refuse(name, "a dtype such as bf16, fp16, fp32, e4m3, e2m1, int8 or int4");
  return value(name) = usual;
}

std::string Fields::flat_dtype(const std::string& name, const char* otherwise) {
  std::string usual = dtype(name, otherwise);
  if (!has(name) || (usual != "e4m3" && usual != "e2m1")) return usual;
  return value(name) = usual == "e4m3" ? "fp8" : "fp4";
}

Input Fields::tensor(const std::string& name) {
  const std::string text = word(name);
  const size_t open = std::min(text.find('['), text.size());
  const size_t end = text.find(']', open) + 1;
  const std::optional<Type> type = type_named(usual_dtype(text.substr(0, open)));
  const std::string said = folded(std::string_view(text).substr(end));
  const size_t gap = std::min(said.find(' '), said.size());
  const auto* named = std::ranges::find(kFills, said.empty() ? kFills[0] : said.substr(0, gap));
  const auto fill = static_cast<Input::Fill>(named - kFills.begin());
  const bool names_experts = Input{.fill = fill}.names_experts();
  const bool has_number = fill == Input::Below || fill == Input::Exactly || names_experts;
  const int64_t number = as_integer(said.substr(gap)).value_or(-1);

  std::vector<int64_t> shape;
  double count = 1;
  if (end > 0) {
    for (const Json& extent : unquoted(text.substr(open, end - open))) {
      shape.push_back(std::max<int64_t>(as_integer(extent).value_or(0), 0));
      count *= static_cast<double>(shape.back());
    }
  }
  if (!type || type->bits < 8 || named == kFills.end() || shape.empty() ||
      (fill != Input::Normal && has_number != type->is_integer()) ||
      (has_number
           ? number < (fill == Input::Exactly ? 0 : 1) || number >= int64_t{1} << (type->bits - 1)
           : gap < said.size())) {
    refuse(name,
           R"(a tensor such as "bf16[128,7168]", "fp32[128,56] powers" or "int32[8] below 100")"
           ", whose elements have 8 to 32 bits");
  }
  if (names_experts && shape.back() > Input::kMostSlots)
    refuse(name, format("rows of at most {} experts", Input::kMostSlots), "invalid_dimensions");
  if (!(count >= 1 && count < kLargestInteger))
    refuse(name, "a tensor of 1 to 2^53 elements, whose extents are numbers", "invalid_dimensions");
  value(name) = format(
      "{}[{}]{}", name_of(*type), fmt::join(shape, ","),
      has_number ? format(" {} {}", *named, number) : (fill == Input::Normal ? "" : " " + said));
  return {*type, shape, type == e8m0 ? Input::Powers : fill, std::max<int64_t>(number, 0)};
}

Fields Fields::object(const std::string& name) {
  if (!value(name).is_object()) refuse(name, "an object");
  return Fields(value(name), prefix_ + name + ".", reason_);
}

std::vector<std::string> Fields::unasked() const {
  std::vector<std::string> names;
  for (const auto& field : object_.items()) {
    if (!asked_.contains(field.key())) names.push_back(printable(field.key()));
  }
  return names;
}

void Fields::finish() const {
  if (unasked().empty()) return;
  throw Refusal{reason_, format("`{}{}` is not known; the fields are {}", prefix_, unasked()[0],
                                fmt::join(asked_, ", "))};
}

}  // namespace tilewright::bench
