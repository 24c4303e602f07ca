#include "support/locked_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <thread>

#include "support/files.h"

namespace tilewright {

LockedFile::LockedFile(std::string path, int flags)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), flags | O_RDWR | O_CLOEXEC | O_NOFOLLOW, 0666)) {}

LockedFile::~LockedFile() {
  if (descriptor_ < 0) return;
  // Closing is not enough if a child was forked meanwhile, since it shares the lock.
  ::flock(descriptor_, LOCK_UN);
  ::close(descriptor_);
}

std::optional<LockedFile> LockedFile::acquire(const std::string& path,
                                              std::chrono::milliseconds patience) {
  using Clock = std::chrono::steady_clock;
  while (true) {
    LockedFile file(path, O_CREAT);
    if (file.descriptor_ < 0) return std::nullopt;
    const Clock::time_point deadline = Clock::now() + patience;
    bool locked = file.try_lock();
    while (!locked && file.has_name() && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(3));
      locked = file.try_lock();
    }
    if (!file.has_name()) continue;
    if (locked) return file;
    if (::unlink(path.c_str()) != 0 && errno != ENOENT) return std::nullopt;
  }
}

std::optional<LockedFile> LockedFile::acquire_abandoned(const std::string& path) {
  LockedFile file(path, 0);
  if (file.descriptor_ < 0 || !file.try_lock() || !file.has_name()) return std::nullopt;
  return file;
}

bool LockedFile::try_lock() const {
  return ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || (errno != EWOULDBLOCK && errno != EINTR);
}

bool LockedFile::has_name() const {
  struct stat held {};
  struct stat named {};
  return ::fstat(descriptor_, &held) == 0 && ::lstat(path_.c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

bool LockedFile::write(std::string_view content) const {
  if (!may_write_file_of(content.size()) || ::ftruncate(descriptor_, 0) != 0) return false;
  for (size_t done = 0; done < content.size();) {
    const ssize_t count = ::pwrite(descriptor_, content.data() + done, content.size() - done,
                                   static_cast<off_t>(done));
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

void LockedFile::rename(const std::string& to) const {
  if (has_name()) static_cast<void>(std::rename(path_.c_str(), to.c_str()));
}

void LockedFile::remove() const {
  if (has_name()) ::unlink(path_.c_str());
}

}  // namespace tilewright
