// Names for content.
#pragma once

#include <string>
#include <string_view>

namespace tilewright {

/// The SHA-256 digest of `content`, as 64 hexadecimal digits.
std::string content_hash(std::string_view content);

}  // namespace tilewright
