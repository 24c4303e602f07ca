// One run at a time in a folder, and on a GPU.
#pragma once

#include <string>

namespace tilewright::bench {

/// It ends with its process, and a child does not inherit it.
class Lock {
 public:
  /// Does not wait: it throws an `Error` about `what` if another process holds the file.
  Lock(const std::string& path, const std::string& what);
  Lock(const Lock&) = delete;
  ~Lock();

 private:
  int descriptor_;
};

}  // namespace tilewright::bench
