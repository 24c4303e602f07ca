#include "ir/names.h"

#include <cctype>

namespace tilewright {

const std::string& Names::of(const void* identity, std::string_view wish) {
  std::string& name = given_[identity];
  if (name.empty()) name = fresh(wish);
  return name;
}

std::string Names::fresh(std::string_view wish) {
  // C keeps leading and doubled underscores for itself.
  std::string stem;
  for (const char c : wish) {
    if (std::isalnum(static_cast<unsigned char>(c)) != 0) {
      stem += c;
    } else if (!stem.empty() && stem.back() != '_') {
      stem += '_';
    }
  }
  if (stem.ends_with('_')) stem.pop_back();
  if (stem.empty() || std::isdigit(static_cast<unsigned char>(stem[0])) != 0) stem.insert(0, "v");
  std::string name = stem;
  while (!taken_.insert(name).second) name = stem + "_" + std::to_string(++suffixes_[stem]);
  return name;
}

}  // namespace tilewright
