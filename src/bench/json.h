// JSON files as people save them, and their text as a terminal may show it.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "support/check.h"

namespace tilewright::bench {

/// Its objects keep their keys sorted, so equal values print alike.
using Json = nlohmann::json;

/// UTF-8, UTF-16 or UTF-32, with comments or without. Throws an `Error` that names the file if it
/// is too large or too deep, is not JSON, or gives one key of an object twice.
Json read_json(const std::string& path, int most_mebibytes);

/// Bytes that are not UTF-8 are replaced.
std::string dump(const Json& value, int indent = -1);
/// A string as it is, and anything else as JSON.
std::string text_of(const Json& value);
/// The same on one line with no control characters, cut to about `most` bytes.
std::string printable(const Json& value, size_t most = 80);

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// The value at a path such as `/op/args/m`, or null.
const Json& at(const Json& root, std::string_view path);

/// Without the `error: ` that one of ours starts with.
std::string message_of(const std::exception& error);

[[noreturn]] inline void fail(std::string_view message) { throw Error(Loc::unknown(), message); }

}  // namespace tilewright::bench
