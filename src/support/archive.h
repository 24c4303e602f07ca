// Values as bytes, for the build that wrote them to read back.
//
// A value is trivially copyable and holds no pointer; or is a string or a vector; or has a method
// `fields()` that ties its members together.
#pragma once

#include <cstring>
#include <string>
#include <tuple>

#include "support/check.h"

namespace tilewright {
namespace archive {

/// Calls `move(address, size)` on each run of bytes in `value`, which may fill them in.
template <class T, class Move>
void traverse(T& value, const Move& move) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    move(&value, sizeof value);
  } else if constexpr (requires { value.fields(); }) {
    std::apply([&](auto&... field) { (traverse(field, move), ...); }, value.fields());
  } else {
    size_t size = value.size();
    traverse(size, move);
    value.resize(size);
    for (auto& element : value) traverse(element, move);
  }
}

}  // namespace archive

template <class T>
std::string to_bytes(T value) {
  std::string bytes;
  archive::traverse(value, [&](const void* from, size_t size) {
    bytes.append(static_cast<const char*>(from), size);
  });
  return bytes;
}

template <class T>
T from_bytes(std::string_view bytes) {
  T value;
  archive::traverse(value, [&](void* to, size_t size) {
    TILE_CHECK(size <= bytes.size());
    std::memcpy(to, bytes.data(), size);
    bytes.remove_prefix(size);
  });
  return value;
}

}  // namespace tilewright
