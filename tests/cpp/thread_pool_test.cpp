#include "cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <thread>

#include "harness.h"

namespace tilewright::cpu {
namespace {

bool covers_once(int64_t count, int threads) {
  std::vector<int> visits(count);
  share_out(count, threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++visits[i];
    return true;
  });
  return std::ranges::count(visits, 1) == count;
}

TEST(ThreadPool, CoversEachNumberOnce) {
  for (const int64_t count : {1, 2, 7, 1000}) {
    for (const int threads : {1, 2, 9}) EXPECT_TRUE(covers_once(count, threads));
  }
}

TEST(ThreadPool, ServesSeveralCallersAtOnce) {
  std::vector<std::jthread> callers;
  for (int threads = 2; threads < 6; ++threads) {
    callers.emplace_back([threads] {
      for (int count = 1; count < 200; ++count) ASSERT_TRUE(covers_once(count, threads));
    });
  }
}

TEST(ThreadPool, ACallerFinishesAloneWhileEveryHelperIsBusy) {
  constexpr int kThreads = 40;
  std::latch busy(kThreads), released(1);
  const std::jthread other([&] {
    share_out(kThreads, kThreads, [&](int64_t, int64_t) {
      busy.count_down();
      released.wait();
      return true;
    });
  });
  busy.wait();
  EXPECT_TRUE(covers_once(100, 4));
  released.count_down();
}

TEST(ThreadPool, StopsAfterAFailure) {
  std::atomic<int> ranges = 0;
  share_out(1000, 3, [&](int64_t, int64_t) { return ++ranges == 0; });
  EXPECT_LE(ranges, 3);
}

TEST(ThreadPool, HelpersKeepToTheCallersCores) {
  const ScopedVariable unset("TILEWRIGHT_THREADS", nullptr);
  ASSERT_TRUE(covers_once(3, 3));
  std::jthread([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(thread_count(), 1);
    std::latch all_there(3);
    share_out(3, 3, [&](int64_t, int64_t) {
      cpu_set_t own{};
      sched_getaffinity(0, sizeof own, &own);
      EXPECT_TRUE(CPU_EQUAL(&own, &one));
      all_there.arrive_and_wait();
      return true;
    });
  }).join();
}

TEST(ThreadPool, TakesItsSizeFromTheEnvironment) {
  const ScopedVariable five("TILEWRIGHT_THREADS", "5");
  EXPECT_EQ(thread_count(), 5);
  for (const char* text : {"0", "-1", "many", "2 ", "99999999999"}) {
    const ScopedVariable wrong("TILEWRIGHT_THREADS", text);
    EXPECT_TRUE(fails_with<Error>([] { thread_count(); }, {"TILEWRIGHT_THREADS", text}));
  }
}

}  // namespace
}  // namespace tilewright::cpu
