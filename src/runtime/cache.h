// The disk cache, which any number of threads and processes may share.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace tilewright {

/// Keeps the results of slow pure functions, one file for each, named by the hash of their input.
///
/// An entry appears whole or not at all, and carries a checksum. One that is missing, damaged or in
/// another format is made again. A folder that cannot be written costs time and nothing else.
/// Of those that miss the same entry at once, one makes it and the others wait.
class DiskCache {
 public:
  using Entry = std::vector<std::string>;

  static constexpr uint64_t kDefaultLimitBytes = uint64_t{1} << 30;

  /// An empty name keeps nothing. To stay within the limit, the entries that have gone unused for
  /// longest are removed.
  explicit DiskCache(std::string folder, uint64_t limit_bytes = kDefaultLimitBytes)
      : folder_(std::move(folder)), limit_bytes_(limit_bytes) {}

  /// `TILEWRIGHT_CACHE`, or `tilewright` in the user's cache folder; and `TILEWRIGHT_CACHE_SIZE`.
  static DiskCache from_environment();

  /// `key` must hold everything on which the result of `make` depends.
  Entry get(std::string_view key, const std::function<Entry()>& make) const;

  const std::string& folder() const { return folder_; }
  uint64_t limit_bytes() const { return limit_bytes_; }
  /// Removes the entries that do not fit so much room, and gives the size of the rest.
  uint64_t trim(uint64_t room_bytes = UINT64_MAX) const;

 private:
  std::string folder_;
  uint64_t limit_bytes_;
};

}  // namespace tilewright
