#include "support/files.h"

#include <sys/resource.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>

#include "support/check.h"

namespace tilewright {

namespace fs = std::filesystem;

std::optional<std::string> read_file(const std::string& path) {
  std::error_code error;
  const auto size = fs::file_size(path, error);
  if (error) return std::nullopt;
  std::string content(size, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.read(content.data(), static_cast<std::streamsize>(size))) return std::nullopt;
  return content;
}

bool may_write_file_of(size_t bytes) {
  rlimit limit{};
  return ::getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur;
}

bool write_file_atomically(const std::string& path, std::string_view content) {
  if (!may_write_file_of(content.size())) return false;
  std::error_code error;
  fs::create_directories(fs::path(path).parent_path(), error);

  // Process ids repeat between the containers and hosts that share a folder.
  std::random_device random;
  const std::string draft = format("{}.{:08x}{:08x}.tmp", path, random(), random());
  std::ofstream file(draft, std::ios::binary);
  file.write(content.data(), static_cast<std::streamsize>(content.size()));
  file.close();
  if (file) fs::rename(draft, path, error);
  if (file && !error) return true;
  fs::remove(draft, error);
  return false;
}

TemporaryFolder::TemporaryFolder() {
  const std::string parent = environment("TMPDIR").value_or("/tmp");
  path_ = parent + "/tilewright-XXXXXX";
  if (mkdtemp(path_.data()) != nullptr) return;
  throw Error(Loc::unknown(), format("cannot make a folder in {}: {}. Set TMPDIR to another",
                                     parent, std::generic_category().message(errno)));
}

std::string TemporaryFolder::write(std::string_view name, std::string_view content) const {
  std::string file = format("{}/{}", path_, name);
  if (write_file_atomically(file, content)) return file;
  throw Error(Loc::unknown(), format("cannot write {}. Set TMPDIR to a folder with room", file));
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the library sets none
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace tilewright
