// A file that one thread of one process holds at a time.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace tilewright {

/// The lock is the operating system's, so it ends when its holder dies. A holder may rename or
/// remove the file; those that wait then compete for a new file of that name.
///
/// On a file system with no locks, everybody holds the file at once.
class LockedFile {
 public:
  /// Creates the file if need be. A holder that outlasts `patience`, such as a stopped process,
  /// loses the name. Nothing if the file cannot be written.
  static std::optional<LockedFile> acquire(const std::string& path,
                                           std::chrono::milliseconds patience);
  /// Nothing if the file is missing, or somebody holds it.
  static std::optional<LockedFile> acquire_abandoned(const std::string& path);

  LockedFile(LockedFile&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  LockedFile& operator=(LockedFile&&) = delete;
  ~LockedFile();

  /// Replaces the content. Returns whether all of it was written.
  bool write(std::string_view content) const;
  /// These two do nothing once the file has lost its name.
  void rename(const std::string& to) const;
  void remove() const;

 private:
  LockedFile(std::string path, int flags);
  bool try_lock() const;
  bool has_name() const;

  std::string path_;
  int descriptor_;
};

}  // namespace tilewright
