// Test lists, and their cases.
#pragma once

#include "bench/fields.h"

namespace tilewright::bench {

struct Case {
  std::string id;  ///< From the type and the arguments alone.
  std::string type;
  Json args = Json::object();
  std::string name;  ///< This and the sources are labels, which may be any text.
  std::set<std::string> sources;
  std::string list;
  std::string place;                 ///< The file and the number, for messages.
  std::vector<std::string> ignored;  ///< The keys beside `args` that mean nothing to us.

  std::optional<Refusal> refusal;
  Job job;  ///< Unless there is a refusal, like the next.
  Cost cost;

  /// Whether the list is at fault, rather than the library.
  bool is_invalid() const { return refusal && refusal->reason.starts_with("invalid_"); }
};

Case read_case(Json entry, const std::string& list, const std::string& place);

/// A file; or `builtin`, or `builtin:` and an operator. Throws an `Error` if it is no list.
std::vector<Case> read_list(const std::string& path);

/// The quantiser at every finite `bf16` and every boundary, and tensors beyond 2^32 elements.
std::vector<Case> validation_cases();

/// The arguments on one line, as in `m=1 n=64 k=128 a=e4m3/ue8m0...`.
std::string summary(const Json& args);

}  // namespace tilewright::bench
