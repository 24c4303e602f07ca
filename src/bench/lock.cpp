#include "bench/lock.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bench/json.h"

namespace tilewright::bench {

Lock::Lock(const std::string& path, const std::string& what) {
  constexpr int kFlags = O_RDWR | O_CLOEXEC | O_NOFOLLOW;
  constexpr mode_t kEveryone = 0666;
  // In /tmp, Linux refuses `O_CREAT` for another user's file.
  descriptor_ = ::open(path.c_str(), kFlags | O_CREAT | O_EXCL, kEveryone);
  if (descriptor_ >= 0) ::fchmod(descriptor_, kEveryone);
  if (descriptor_ < 0 && errno == EEXIST) descriptor_ = ::open(path.c_str(), kFlags);
  if (descriptor_ < 0)
    fail(format("cannot write {}: {}", path, std::generic_category().message(errno)));

  struct flock whole {};
  whole.l_type = F_WRLCK;
  // Any other failure is of a file system that has no locks.
  if (::fcntl(descriptor_, F_SETLK, &whole) == 0 || (errno != EACCES && errno != EAGAIN)) return;
  ::close(descriptor_);
  fail(format("another `tilewright bench` is using {}", what));
}

Lock::~Lock() { ::close(descriptor_); }

}  // namespace tilewright::bench
