// The disk cache, which any number of threads and processes may share.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace tilewright {

/// Keeps the results of slow pure functions, one file for each, named by the hash of their input.
///
/// An entry appears whole or not at all, and carries a checksum. One that is missing, damaged or in
/// another format is made again. A folder that cannot be written costs time and nothing else.
class DiskCache {
 public:
  using Entry = std::vector<std::string>;

  /// An empty name keeps nothing.
  explicit DiskCache(std::string folder) : folder_(std::move(folder)) {}

  /// `TILEWRIGHT_CACHE`, or `tilewright` in the user's cache folder.
  static DiskCache from_environment();

  /// `key` must hold everything on which the result of `make` depends.
  Entry get(std::string_view key, const std::function<Entry()>& make) const;

 private:
  std::string folder_;
};

}  // namespace tilewright
