// Text inside a page.
#pragma once

#include "support/check.h"

namespace tilewright {

/// It stays text, in an element and in a quoted attribute.
inline std::string escaped(std::string_view text) {
  std::string out;
  for (const char c : text) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    is_markup ? out += format("&#{};", static_cast<int>(c)) : out += c;
  }
  return out;
}

}  // namespace tilewright
