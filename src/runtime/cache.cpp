#include "runtime/cache.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <memory>
#include <sstream>

#include "support/check.h"
#include "support/files.h"
#include "support/hash.h"
#include "support/locked_file.h"

namespace tilewright {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* kEntry = ".entry";
constexpr const char* kDraft = ".draft";

// Only a process that is alive but stopped holds its lock for so long.
constexpr auto kPatienceWithWriter = 120s;
constexpr auto kPatienceWithLedger = 5s;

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

std::optional<DiskCache::Entry> load(const std::string& name, const std::string& path) {
  const auto file = read_file(path);
  auto entry = file ? unpack(name, *file) : std::nullopt;
  if (entry) ::utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return entry;
}

/// Other files may share the folder, and are never touched.
bool is_ours(const fs::path& path, std::string_view extension) {
  const std::string stem = path.stem();
  return path.extension() == extension && stem.size() == content_hash("").size() &&
         stem.find_first_not_of("0123456789abcdef") == std::string::npos;
}

/// Removes the drafts of dead writers, and the least recently used entries beyond `room_bytes`.
/// Gives the size of the rest.
uint64_t trim(const std::string& folder, uint64_t room_bytes) {
  std::vector<std::tuple<fs::file_time_type, uint64_t, std::string>> entries;
  uint64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    std::error_code gone;
    if (is_ours(file->path(), kDraft)) {
      if (const auto draft = LockedFile::acquire_abandoned(file->path())) draft->remove();
    } else if (is_ours(file->path(), kEntry)) {
      const uint64_t size = file->file_size(gone);
      if (gone) continue;
      entries.emplace_back(file->last_write_time(gone), size, file->path());
      total += size;
    }
  }
  std::ranges::sort(entries);
  for (const auto& [used, size, path] : entries) {
    if (total <= room_bytes) break;
    if (fs::remove(path, error) || !error) total -= size;
  }
  return total;
}

/// Makes room for a new entry, which must appear before the returned lock is released.
///
/// A ledger holds an upper bound on the entries' size, and the day on which they were last counted,
/// so that few writers have to list the folder.
std::optional<LockedFile> reserve(const std::string& folder, uint64_t bytes, uint64_t limit_bytes) {
  const std::string path = folder + "/tilewright.ledger";
  auto ledger = LockedFile::acquire(path, kPatienceWithLedger);
  const int64_t today = std::chrono::system_clock::now().time_since_epoch() / std::chrono::days(1);
  const uint64_t room = limit_bytes - bytes;
  uint64_t total = 0;
  int64_t day = 0;
  std::istringstream(read_file(path).value_or("")) >> total >> day;
  // Leaving an eighth free spares the next writers a count.
  if (day != today || total > room) total = trim(folder, room - room / 8);
  if (ledger) ledger->write(format("{} {}\n", total + bytes, today));
  return ledger;
}

uint64_t parse_size(const std::string& text) {
  uint32_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error == std::errc()) {
    const std::string_view unit = end;
    if (unit.empty() && count == 0) return 0;
    for (const auto& [name, shift] : {std::pair{"K", 10}, {"M", 20}, {"G", 30}}) {
      if (unit == name) return uint64_t{count} << shift;
    }
  }
  throw Error(Loc::unknown(),
              format("TILEWRIGHT_CACHE_SIZE must be a size such as 500M or 2G, not `{}`", text));
}

std::string default_folder() {
  if (const auto caches = environment("XDG_CACHE_HOME")) return *caches + "/tilewright";
  if (const auto home = environment("HOME")) return *home + "/.cache/tilewright";
  return "";
}

}  // namespace

DiskCache DiskCache::from_environment() {
  const auto size = environment("TILEWRIGHT_CACHE_SIZE");
  return DiskCache(environment("TILEWRIGHT_CACHE").value_or(default_folder()),
                   size ? parse_size(*size) : kDefaultLimitBytes);
}

uint64_t DiskCache::trim(uint64_t room_bytes) const {
  return tilewright::trim(folder_, room_bytes);
}

DiskCache::Entry DiskCache::get(std::string_view key, const std::function<Entry()>& make) const {
  if (folder_.empty() || limit_bytes_ == 0) return make();
  const std::string name = content_hash(key);
  const std::string stem = format("{}/{}", folder_, name);
  const std::string path = stem + kEntry;
  if (auto entry = load(name, path)) return std::move(*entry);

  // The draft is also the lock on its entry. Without locks, the checksum catches a collision.
  std::error_code error;
  fs::create_directories(folder_, error);
  const auto draft = LockedFile::acquire(stem + kDraft, kPatienceWithWriter);
  if (!draft) return make();
  const auto discard = [](const LockedFile* file) { file->remove(); };
  const std::unique_ptr<const LockedFile, decltype(discard)> unless_renamed(&*draft, discard);
  if (auto entry = load(name, path)) return std::move(*entry);

  Entry entry = make();
  if (const std::string file = pack(name, entry);
      file.size() <= limit_bytes_ && draft->write(file)) {
    const auto ledger = reserve(folder_, file.size(), limit_bytes_);
    draft->rename(path);
  }
  return entry;
}

}  // namespace tilewright
