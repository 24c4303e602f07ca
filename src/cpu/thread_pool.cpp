#include "cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>
#include <vector>

#include "support/check.h"
#include "support/files.h"

namespace tilewright::cpu {
namespace {

constexpr int kMostThreads = 1024;
/// How long a thread stays awake with nothing to do. Launches often follow each other sooner.
constexpr std::chrono::microseconds kPatience{50};

/// The cores that a thread may run on.
class Affinity {
 public:
#ifdef __linux__
  Affinity() { known_ = sched_getaffinity(0, sizeof cores_, &cores_) == 0; }
  int count() const { return known_ ? CPU_COUNT(&cores_) : all_cores(); }
  /// Makes the calling thread, whose affinity this is, follow `other`.
  void follow(const Affinity& other) {
    if (!other.known_ || CPU_EQUAL(&cores_, &other.cores_)) return;
    *this = other;
    sched_setaffinity(0, sizeof cores_, &cores_);
  }

 private:
  cpu_set_t cores_{};
  bool known_;
#else
  int count() const { return all_cores(); }
  void follow(const Affinity& /*other*/) {}

 private:
#endif
  static int all_cores() {
    return static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
  }
};

/// Gives up the core between tests, in case another thread needs it.
void wait_briefly(FunctionRef<bool()> is_over) {
  const auto end = std::chrono::steady_clock::now() + kPatience;
  while (!is_over() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

struct Job {
  int64_t count;
  int threads;
  FunctionRef<bool(int64_t, int64_t)> work;
  Affinity affinity;
  std::atomic<int64_t> next = 0;
  std::atomic<int> helpers = 0;  ///< At work on it. It changes only under the pool's mutex.

  bool wants_help() const { return helpers + 1 < threads && next < count; }

  /// Ranges shrink towards the end, so that all threads finish together.
  void take_part() {
    for (int64_t begin = next; begin < count;) {
      const int64_t end = begin + std::max<int64_t>((count - begin) / (int64_t{8} * threads), 1);
      if (!next.compare_exchange_weak(begin, end)) continue;
      if (!work(begin, end)) next = count;
      begin = next;
    }
  }
};

class Pool {
 public:
  /// It is never destroyed, since its threads outlive `main`. A child of `fork` has none of them,
  /// and starts another.
  static Pool& get() {
    static std::atomic<Pool*> current = [] {
      pthread_atfork(nullptr, nullptr, [] { current = new Pool(current); });
      return new Pool(nullptr);
    }();
    return *current;
  }

  void run(Job& job) {
    std::unique_lock lock(mutex_);
    grow_to(job.threads - 1);
    jobs_.push_back(&job);
    ++posted_;
    const int wanted = std::min(job.threads - 1, sleepers_);
    const bool wants_all = wanted == sleepers_;
    lock.unlock();
    for (int i = 0; i < (wants_all ? 0 : wanted); ++i) has_work_.notify_one();
    if (wants_all) has_work_.notify_all();

    job.take_part();
    wait_briefly([&] { return job.helpers == 0; });
    lock.lock();
    std::erase(jobs_, &job);
    has_ended_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  explicit Pool(const Pool* before_fork) : before_fork_(before_fork) {}

  /// Signals are left to the program's own threads. If no more can be started, fewer do the work.
  void grow_to(int count) {
    if (size_ >= count) return;
    sigset_t all;
    sigset_t old;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    try {
      for (; size_ < count; ++size_) std::thread(&Pool::serve, this).detach();
    } catch (const std::system_error&) {
    }
    pthread_sigmask(SIG_SETMASK, &old, nullptr);
  }

  [[noreturn]] void serve() {
    Affinity own;
    std::unique_lock lock(mutex_);
    for (;;) {
      const auto found = std::ranges::find_if(jobs_, &Job::wants_help);
      if (found == jobs_.end()) {
        rest(lock);
        continue;
      }
      Job& job = **found;
      ++job.helpers;
      lock.unlock();
      own.follow(job.affinity);
      job.take_part();
      lock.lock();
      if (--job.helpers == 0) has_ended_.notify_all();
    }
  }

  void rest(std::unique_lock<std::mutex>& lock) {
    const auto has_news = [this, seen = posted_.load()] { return posted_ != seen; };
    lock.unlock();
    wait_briefly(has_news);
    lock.lock();
    ++sleepers_;
    has_work_.wait(lock, has_news);
    --sleepers_;
  }

  [[maybe_unused]] const Pool* before_fork_;  ///< So that a leak checker still finds it.
  std::mutex mutex_;
  std::condition_variable has_work_, has_ended_;
  std::vector<Job*> jobs_;
  std::atomic<uint64_t> posted_ = 0;
  int size_ = 0;
  int sleepers_ = 0;
};

}  // namespace

int thread_count() {
  const std::optional<std::string> text = environment("TILEWRIGHT_THREADS");
  if (!text) return Affinity().count();
  int count = 0;
  const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), count);
  if (error == std::errc{} && *end == '\0' && count >= 1 && count <= kMostThreads) return count;
  throw Error(Loc::unknown(),
              format("TILEWRIGHT_THREADS is a number from 1 to {}, not `{}`", kMostThreads, *text));
}

void share_out(int64_t count, int threads, FunctionRef<bool(int64_t, int64_t)> work) {
  if (threads == 1 || count == 1) return void(work(0, count));
  Job job{count, static_cast<int>(std::min<int64_t>(threads, count)), work};
  Pool::get().run(job);
}

}  // namespace tilewright::cpu
