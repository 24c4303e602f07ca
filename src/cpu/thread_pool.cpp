#include "cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <bitset>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>

#include "support/check.h"
#include "support/files.h"

namespace tilewright::cpu {
namespace {

constexpr int kMostThreads = 1024;
constexpr size_t kApartBytes = 128;  // Neighbouring cache lines are fetched in pairs.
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

/// The calling thread's. To ask the system takes as long as a small launch, so an answer is kept.
const Affinity& recent_affinity() {
  constexpr std::chrono::milliseconds kShelfLife{1};
  thread_local Affinity known;
  thread_local auto asked = std::chrono::steady_clock::now();
  if (const auto now = std::chrono::steady_clock::now(); now - asked > kShelfLife)
    known = Affinity(), asked = now;
  return known;
}

/// Each thread starts on a run of its own, so that it reads memory in order and meets no other.
/// Then it helps with the others' runs.
class Job {
 public:
  Job(int64_t count, int threads, FunctionRef<bool(int64_t, int64_t)> work)
      : work_(work), used_(std::min(threads, kMostRuns)) {
    const auto start = [&](int i) {
      return count / used_ * i + std::min<int64_t>(i, count % used_);
    };
    for (int i = 0; i < used_; ++i) new (&runs_[i]) Run{start(i), start(i + 1)};
  }

  /// The caller is number 0, and goes through all in order. So a block may wait for earlier ones.
  void take_part(int number, FunctionRef<void()> before_each_range) {
    for (int i = 0; i < used_; ++i) {
      Run& run = runs_[(number + i) % used_];
      for (int64_t begin = run.next; begin < run.end && !has_failed_;) {
        // Ranges shrink towards the end, so that all threads finish together.
        const int64_t end = begin + std::max<int64_t>((run.end - begin) / 8, 1);
        if (!run.next.compare_exchange_weak(begin, end)) continue;
        before_each_range();
        if (!work_(begin, end)) has_failed_ = true;
        begin = run.next;
      }
    }
  }

  const Affinity& affinity = recent_affinity();

 private:
  static constexpr int kMostRuns = 64;

  struct alignas(kApartBytes) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  FunctionRef<bool(int64_t, int64_t)> work_;
  int used_;
  std::atomic<bool> has_failed_ = false;
  union {
    Run runs_[kMostRuns];  ///< Only those that are used are constructed.
  };
};

/// A thread that is offered one job at a time. An offer that it has not yet taken can be withdrawn.
class alignas(kApartBytes) Helper {
 public:
  bool offer(Job& job) { return state_ == kIdle && change(kIdle, offered(job)); }
  void dismiss(Job& job) {
    if (state_ == offered(job) && change(offered(job), kIdle)) return;
    await([&] { return state_ != offered(job) + kTaken; });
  }

  [[noreturn]] void serve(int number) {
    for (Affinity own;;) {
      uintptr_t seen = kIdle;
      await([&] { return (seen = state_) != kIdle; });
      if (!change(seen, seen + kTaken)) continue;
      Job& job = *std::bit_cast<Job*>(seen);
      own.follow(job.affinity);
      job.take_part(number, [] {});
      change(seen + kTaken, kIdle);
    }
  }

 private:
  static constexpr uintptr_t kIdle = 0, kTaken = 1;

  static uintptr_t offered(Job& job) { return std::bit_cast<uintptr_t>(&job); }

  bool change(uintptr_t from, uintptr_t to) {
    if (!state_.compare_exchange_strong(from, to)) return false;
    if (sleepers_ > 0) {
      const std::lock_guard lock(mutex_);
      has_changed_.notify_all();
    }
    return true;
  }

  /// It spins at first, but gives up the core now and then, in case another thread needs it.
  void await(FunctionRef<bool()> is_over) {
    constexpr int kSpins = 4096;
    if (is_over()) return;
    const auto end = std::chrono::steady_clock::now() + kPatience;
    while (std::chrono::steady_clock::now() < end) {
      for (int spin = 0; spin < kSpins; ++spin) {
        if (is_over()) return;
      }
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    has_changed_.wait(lock, is_over);
    --sleepers_;
  }

  std::atomic<uintptr_t> state_ = kIdle;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable has_changed_;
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

  /// Helpers that other callers hold are asked again as the work goes on.
  void run(Job& job, int wanted) {
    grow_to(wanted);
    std::bitset<kMostThreads> asked;
    int end = 0;
    job.take_part(0, [&] {
      for (int i = 0; wanted > 0 && i < size_; ++i) {
        if (asked[i] || !helpers_[i].offer(job)) continue;
        asked[i] = true;
        --wanted;
        end = std::max(end, i + 1);
      }
    });
    for (int i = 0; i < end; ++i) {
      if (asked[i]) helpers_[i].dismiss(job);
    }
  }

 private:
  explicit Pool(const Pool* before_fork) : before_fork_(before_fork) {}

  /// Signals are left to the program's own threads. If no more can be started, fewer do the work.
  void grow_to(int count) {
    if (size_ >= count) return;
    const std::lock_guard lock(growing_);
    sigset_t all;
    sigset_t old;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    try {
      for (; size_ < count; ++size_)
        std::thread(&Helper::serve, &helpers_[size_], size_ + 1).detach();
    } catch (const std::system_error&) {
    }
    pthread_sigmask(SIG_SETMASK, &old, nullptr);
  }

  [[maybe_unused]] const Pool* before_fork_;  ///< So that a leak checker still finds it.
  std::mutex growing_;
  std::atomic<int> size_ = 0;
  std::array<Helper, kMostThreads> helpers_;
};

}  // namespace

int thread_count() {
  const std::optional<std::string> text = environment("TILEWRIGHT_THREADS");
  if (!text) return recent_affinity().count();
  int count = 0;
  const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), count);
  if (error == std::errc{} && *end == '\0' && count >= 1 && count <= kMostThreads) return count;
  throw Error(Loc::unknown(),
              format("TILEWRIGHT_THREADS is a number from 1 to {}, not `{}`", kMostThreads, *text));
}

void share_out(int64_t count, int threads, FunctionRef<bool(int64_t, int64_t)> work) {
  threads = static_cast<int>(std::min<int64_t>(threads, count));
  if (threads <= 1) return void(work(0, count));
  Job job(count, threads, work);
  Pool::get().run(job, threads - 1);
}

}  // namespace tilewright::cpu
