// The fields of a case, in whichever way they are spelled.
#pragma once

#include <set>

#include "bench/job.h"
#include "bench/json.h"

namespace tilewright::bench {

/// Why a case cannot run. It is thrown while the case is read, and ends nothing else.
struct Refusal {
  std::string reason;  ///< A code.
  std::string message;
};

/// In lower case, with no space around it.
std::string folded(std::string_view text);
/// `bf16` for `torch.BFloat16`, and so on. A name that is not known is only folded.
std::string usual_dtype(std::string_view name);
/// Nothing unless that is the usual name of one of our types.
std::optional<Type> type_named(std::string_view name);
std::string name_of(Type type);

/// Reads the fields of an object, and rewrites each in its usual spelling, so that equal cases come
/// out equal. A null field counts as absent. An absent one is refused unless it has a default.
class Fields {
 public:
  /// Folds the keys. `prefix` stands before them in messages.
  explicit Fields(Json& object, std::string prefix = "", std::string reason = "invalid_args");

  bool has(const std::string& name);
  int64_t integer(const std::string& name, std::optional<int64_t> otherwise = {});
  int64_t positive(const std::string& name, std::optional<int64_t> otherwise = {});
  std::vector<int64_t> integers(const std::string& name, size_t count);
  double real(const std::string& name);
  bool flag(const std::string& name, std::optional<bool> otherwise = {});
  std::string word(const std::string& name, const char* otherwise = nullptr);
  std::string choice(const std::string& name, const std::vector<std::string>& choices,
                     const char* otherwise = nullptr);
  /// Plain `fp8` and `fp4` are a flat list's names for `e4m3` and `e2m1`.
  std::string dtype(const std::string& name, const char* otherwise = nullptr);
  std::string flat_dtype(const std::string& name, const char* otherwise = nullptr);
  /// As `bf16[128,7168]`, perhaps followed by a fill.
  Input tensor(const std::string& name);
  Fields object(const std::string& name);
  Json& value(const std::string& name);

  std::vector<std::string> unasked() const;
  /// Refuses any field that nobody has asked for.
  void finish() const;

 private:
  [[noreturn]] void refuse(const std::string& name, std::string_view expected,
                           const char* reason = nullptr) const;

  Json& object_;
  std::string prefix_, reason_;
  std::set<std::string> asked_;
};

}  // namespace tilewright::bench
