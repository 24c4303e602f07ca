// Distinct names for things that are known by identity.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

namespace tilewright {

/// Names are identifiers of C. They depend only on the order in which things are first named.
class Names {
 public:
  void reserve(std::string_view name) { taken_.emplace(name); }
  /// The name of `identity`, which the first call makes from `wish`.
  const std::string& of(const void* identity, std::string_view wish);
  std::string fresh(std::string_view wish);

 private:
  std::unordered_map<const void*, std::string> given_;
  std::unordered_map<std::string, int> suffixes_;
  std::unordered_set<std::string> taken_;
};

}  // namespace tilewright
