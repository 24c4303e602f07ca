#include "bench/cases.h"

#include <fmt/format.h>

#include <filesystem>

#include "bench/case_types.h"
#include "support/hash.h"

namespace tilewright::bench {
namespace {

constexpr int kMostMebibytes = 16;
constexpr size_t kMostCases = 100'000;
constexpr std::string_view kBuiltin = "builtin";

/// As OperatorX's reproducer makes it.
std::string id_of(const std::string& type, const Json& args) {
  const Json identity{{"args", args}, {"opType", type}};
  return format("{}-{}", type, content_hash(identity.dump(-1, ' ', true)).substr(0, 16));
}

void read_identity(Fields& entry, Case& result) {
  if (entry.has("name")) result.name = text_of(entry.value("name"));
  if (entry.has("sources")) {
    for (const Json& source : entry.value("sources")) result.sources.insert(text_of(source));
  }
  if (entry.has("args")) result.args = entry.value("args");
  for (const char* key : {"type", "optype", "op_type"}) {
    if (!entry.has(key)) continue;
    if (!result.type.empty() && result.type != entry.word(key))
      throw Refusal{"invalid_case", format("`{}` names a second type", key)};
    result.type = entry.word(key);
  }
  if (result.type.empty()) throw Refusal{"invalid_case", "`type` is missing"};
  if (!entry.value("args").is_object()) throw Refusal{"invalid_case", "`args` must be an object"};
}

std::vector<Case> builtin_cases(std::string_view name) {
  std::vector<Case> cases;
  std::vector<std::string_view> known;
  for (const ops::Operator& entry : ops::operators()) {
    known.push_back(entry.name);
    if (name != kBuiltin && name.substr(kBuiltin.size() + 1) != entry.name) continue;
    for (const std::string& args : entry.typical()) {
      cases.push_back(read_case({{"type", entry.name}, {"args", Json::parse(args)}},
                                std::string(kBuiltin), std::string(name)));
    }
  }
  if (cases.empty())
    fail(format("{}: no such list; the operators are {}", name, fmt::join(known, ", ")));
  return cases;
}

/// The entries of a list, of an object that has one under some key, or a single case.
Json entries_of(Json content, const std::string& path) {
  if (content.is_array()) return content;
  if (!content.is_object())
    fail(format("{}: must hold a list of cases, but holds {}", path, printable(dump(content))));
  std::vector<Json*> lists;
  for (const auto& field : content.items()) {
    if (folded(field.key()) == "args" || folded(field.key()) == "sources")
      return Json::array({content});
    if (field.value().is_array()) lists.push_back(&field.value());
  }
  if (lists.size() != 1)
    fail(format("{}: must hold a list of cases, or one case with `type` and `args`", path));
  return std::move(*lists[0]);
}

/// The values inside a descriptor, between slashes.
std::string brief(const Json& value) {
  if (value.is_primitive()) return text_of(value);
  std::vector<std::string> parts;
  for (const auto& field : value.items()) {
    const bool is_flag = field.value().is_boolean() && value.is_object();
    if (!is_flag || field.value()) parts.push_back(is_flag ? field.key() : brief(field.value()));
  }
  return format("{}", fmt::join(parts, value.is_array() ? "x" : "/"));
}

}  // namespace

Case read_case(Json entry, const std::string& list, const std::string& place) {
  Case result{.list = list, .place = place};
  Json given_id;
  try {
    if (!entry.is_object()) {
      result.args = {{"entry", entry}};
      throw Refusal{"invalid_case", format("must be an object, but is {}", printable(dump(entry)))};
    }
    Fields fields(entry, "", "invalid_case");
    read_identity(fields, result);
    if (fields.has("id")) given_id = fields.word("id");
    result.ignored = fields.unasked();
    result.job = job_for(result.type, result.args);
    result.cost = cost_of(result.job);
  } catch (const Refusal& refusal) {
    result.refusal = refusal;
  } catch (const ArgumentError& error) {
    result.refusal = {"invalid_args", message_of(error)};
  }
  if (result.type.empty()) result.type = "unknown";
  result.id = id_of(result.type, result.args);
  if (!given_id.is_null() && given_id != result.id && !result.is_invalid()) {
    result.refusal = {"invalid_case", format("`id` is {}, but the type and the arguments give {}",
                                             printable(given_id), printable(result.id))};
  }
  // It must not pass for a valid case with the same arguments.
  if (result.refusal && result.refusal->reason == "invalid_case")
    result.id = id_of(result.type, entry);
  if (result.is_invalid()) result.refusal->message.insert(0, place + ": ");
  return result;
}

std::vector<Case> read_list(const std::string& path) {
  if (path == kBuiltin || path.starts_with(format("{}:", kBuiltin))) return builtin_cases(path);
  Json entries = entries_of(read_json(path, kMostMebibytes), path);
  if (entries.size() > kMostCases)
    fail(format("{}: has {} cases, and a list may have {}", path, entries.size(), kMostCases));
  const std::string list = std::filesystem::path(path).stem();
  std::vector<Case> cases;
  cases.reserve(entries.size());
  for (Json& entry : entries)
    cases.push_back(
        read_case(std::move(entry), list, format("{}: case {}", path, cases.size() + 1)));
  return cases;
}

std::vector<Case> validation_cases() {
  const Json entries = Json::parse(R"([
    {"name": "finite_bf16", "type": "quantize",
     "args": {"x": "bf16[65280,128] every_bf16", "format": "e4m3", "amax_floor": 1e-10}},
    {"name": "exponent_boundaries", "type": "quantize",
     "args": {"x": "fp32[1530,128] boundaries", "format": "e4m3", "amax_floor": 0}},
    {"name": "inputs_beyond_2_32", "type": "quantize",
     "args": {"x": "bf16[65537,65536]", "format": "e4m3", "amax_floor": 1e-10}},
    {"name": "outputs_beyond_2_32", "type": "gemm",
     "args": {"m": 65537, "n": 65536, "k": 128, "dtype_a": "fp8", "dtype_b": "fp8"}}])");
  std::vector<Case> cases;
  for (const Json& entry : entries)
    cases.emplace_back(read_case(entry, "validate", "validate")).job.is_timed = false;
  return cases;
}

std::string summary(const Json& args) {
  if (!args.is_object()) return dump(args);
  std::vector<std::string> words;
  for (const char* size : {"m", "n", "k"}) {
    if (args.contains(size)) words.push_back(format("{}={}", size, brief(args[size])));
  }
  for (const auto& [key, value] : args.items()) {
    if (key != "m" && key != "n" && key != "k") words.push_back(key + "=" + brief(value));
  }
  return format("{}", fmt::join(words, " "));
}

}  // namespace tilewright::bench
