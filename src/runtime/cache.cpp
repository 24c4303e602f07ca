#include "runtime/cache.h"

#include <charconv>

#include "support/check.h"
#include "support/files.h"
#include "support/hash.h"

namespace tilewright {
namespace {

// A file is a line that names the format, a line with a checksum, and then the parts, each after a
// line with its length. The checksum covers the entry's name too, so a misplaced file is a miss.
constexpr std::string_view kFormat = "tilewright cache 1";

std::string header(const std::string& name, std::string_view body) {
  return format("{}\n{}\n", kFormat, content_hash(name + std::string(body)));
}

std::string pack(const std::string& name, const DiskCache::Entry& entry) {
  std::string body;
  for (const std::string& part : entry) body += format("{}\n", part.size()) + part;
  return header(name, body) + body;
}

std::optional<DiskCache::Entry> unpack(const std::string& name, std::string_view file) {
  std::string_view body = file.substr(std::min(file.size(), header(name, "").size()));
  if (!file.starts_with(header(name, body))) return std::nullopt;
  DiskCache::Entry entry;
  while (!body.empty()) {
    size_t size = 0;
    const size_t start =
        std::from_chars(body.data(), body.data() + body.size(), size).ptr - body.data() + 1;
    if (start > body.size() || size > body.size() - start) return std::nullopt;
    entry.emplace_back(body.substr(start, size));
    body.remove_prefix(start + size);
  }
  return entry;
}

}  // namespace

DiskCache DiskCache::from_environment() {
  if (const auto folder = environment("TILEWRIGHT_CACHE")) return DiskCache(*folder);
  if (const auto caches = environment("XDG_CACHE_HOME")) return DiskCache(*caches + "/tilewright");
  if (const auto home = environment("HOME")) return DiskCache(*home + "/.cache/tilewright");
  return DiskCache("");
}

DiskCache::Entry DiskCache::get(std::string_view key, const std::function<Entry()>& make) const {
  if (folder_.empty()) return make();
  const std::string name = content_hash(key);
  const std::string path = format("{}/{}.entry", folder_, name);
  if (const auto file = read_file(path)) {
    if (auto entry = unpack(name, *file)) return std::move(*entry);
  }
  Entry entry = make();
  write_file_atomically(path, pack(name, entry));
  return entry;
}

}  // namespace tilewright
