// Whole files, and the environment variables that say where they are.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace tilewright {

/// Nothing if the file cannot be read.
std::optional<std::string> read_file(const std::string& path);

/// Whether the process's limit on the size of files allows it. A write past that limit raises a
/// signal that ends the process.
bool may_write_file_of(size_t bytes);

/// Creates or replaces a file, and the folders above it. Whoever reads it meanwhile sees the old
/// content or the new, never a part. Returns whether it succeeded.
bool write_file_atomically(const std::string& path, std::string_view content);

/// A new folder of the user's own under `TMPDIR`, which is removed with all that it holds.
class TemporaryFolder {
 public:
  /// These two throw an `Error` that gives the reason.
  TemporaryFolder();
  /// Gives the file's path.
  std::string write(std::string_view name, std::string_view content) const;

  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

/// The variable's value; nothing if it is unset or empty.
std::optional<std::string> environment(const char* name);

}  // namespace tilewright
