#include <fstream>
#include <mutex>
#include <set>

#include "support/check.h"

namespace tilewright {
namespace {

/// The text of the line, indented and on a line of its own; nothing if the file is gone.
std::string quote(const Loc& loc) {
  std::ifstream file(loc.file);
  std::string text;
  for (int line = 0; line < loc.line; ++line) {
    if (!std::getline(file, text)) return "";
  }
  const size_t start = text.find_first_not_of(" \t");
  return start == std::string::npos ? "" : "\n    " + text.substr(start);
}

std::string report(const Loc& loc, std::string_view kind, std::string_view message) {
  return loc.known() ? format("{}: {}: {}", loc.str(), kind, message)
                     : format("{}: {}", kind, message);
}

}  // namespace

Loc Loc::in(std::string_view file, int line) {
  static std::mutex mutex;
  static std::set<std::string, std::less<>> names;
  const std::lock_guard lock(mutex);
  auto name = names.find(file);
  if (name == names.end()) name = names.emplace(file).first;
  return {name->c_str(), line};
}

std::string Loc::str() const { return format("{}:{}", file, line); }

Error::Error(const Loc& loc, std::string_view message)
    : loc_(loc), text_(report(loc, "error", message) + quote(loc)) {
  for (const Loc* site = loc.caller.get(); site != nullptr; site = site->caller.get()) {
    add_note(*site, "in a macro called here");
  }
}

void Error::add_note(const Loc& loc, std::string_view message) {
  text_ += "\n" + report(loc, "note", message);
}

void Error::add_hint(std::string_view message) { text_ += format("\nhint: {}", message); }

std::string Remark::str() const { return report(loc, "remark", message); }

void internal_error(std::string_view what, const Loc& loc) {
  throw Error(Loc::unknown(),
              format("a bug in Tilewright, please report it ({}): {}", loc.str(), what));
}

}  // namespace tilewright
