#include "runtime/cache.h"

#include <gtest/gtest.h>

#include <atomic>
#include <filesystem>
#include <thread>

#include "cuda/nvrtc.h"
#include "scratch_folder.h"
#include "support/files.h"
#include "support/hash.h"
#include "support/locked_file.h"
#include "tilewright/error.h"

namespace tilewright {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

TEST(Hash, MatchesThePublishedDigests) {
  EXPECT_EQ(content_hash(""), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(content_hash("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
}

struct Cache : testing::Test {
  ScratchFolder folder;
  DiskCache cache{folder.path()};
  const DiskCache::Entry entry = {std::string("a\n\0b", 4), "", "12\n"};

  /// Whether the entry had to be made.
  bool misses(const std::string& key) {
    bool made = false;
    EXPECT_EQ(cache.get(key, [&] { return made = true, entry; }), entry);
    return made;
  }

  std::string path_of(const std::string& key, const char* extension = ".entry") const {
    return folder.path() + "/" + content_hash(key) + extension;
  }

  uint64_t stored_bytes() const {
    uint64_t total = 0;
    for (const std::string& file : folder.files())
      total += file.ends_with(".entry") ? fs::file_size(file) : 0;
    return total;
  }
};

TEST_F(Cache, MakesEachEntryOnce) {
  EXPECT_TRUE(misses("one"));
  EXPECT_FALSE(misses("one"));
  EXPECT_TRUE(misses("two"));
  EXPECT_FALSE(misses("two"));
}

TEST_F(Cache, RebuildsAnEntryThatIsCutShortOrChangedAnywhere) {
  misses("key");
  const std::string path = path_of("key");
  const std::string good = read_file(path).value_or("");
  ASSERT_FALSE(good.empty());
  for (size_t at = 0; at < good.size(); ++at) {
    std::string changed = good;
    changed[at] ^= 1;
    for (const std::string& damaged : {good.substr(0, at), changed}) {
      ASSERT_TRUE(write_file_atomically(path, damaged));
      EXPECT_TRUE(misses("key")) << at;
      EXPECT_EQ(read_file(path), good);
    }
  }
}

TEST_F(Cache, WorksWhereItCannotWrite) {
  ASSERT_TRUE(write_file_atomically(folder.path() + "/file", ""));
  cache = DiskCache(folder.path() + "/file/cache");
  EXPECT_TRUE(misses("key"));
  EXPECT_TRUE(misses("key"));
}

void on_eight_threads(const std::function<void(int)>& work) {
  std::vector<std::thread> threads(8);
  for (int i = 0; i < 8; ++i) threads[i] = std::thread(work, i);
  for (std::thread& thread : threads) thread.join();
}

TEST_F(Cache, OfThreadsThatMissTogetherOneMakesTheEntry) {
  std::atomic<int> made = 0;
  const auto make = [&] {
    std::this_thread::sleep_for(20ms);
    return ++made, entry;
  };
  on_eight_threads([&](int) { EXPECT_EQ(cache.get("key", make), entry); });
  EXPECT_EQ(made, 1);
  EXPECT_FALSE(fs::exists(path_of("key", ".draft")));
}

TEST_F(Cache, TakesOverADraftThatWasLeftAtAnyLength) {
  misses("key");
  const std::string good = read_file(path_of("key")).value_or("");
  for (size_t length = 0; length <= 2 * good.size(); length += 7) {
    fs::remove(path_of("key"));
    ASSERT_TRUE(write_file_atomically(path_of("key", ".draft"), (good + good).substr(0, length)));
    EXPECT_TRUE(misses("key"));
    EXPECT_EQ(read_file(path_of("key")), good);
  }
}

TEST_F(Cache, RemovesWhatWasUnusedForLongestAndNothingForeign) {
  misses("0");
  cache = DiskCache(folder.path(), 4 * stored_bytes());
  for (int i = 0; i < 4; ++i) {
    misses(std::to_string(i));
    fs::last_write_time(path_of(std::to_string(i)),
                        fs::file_time_type::clock::now() - (9 - i) * 1h);
  }
  ASSERT_TRUE(write_file_atomically(path_of("dead", ".draft"), "half"));
  ASSERT_TRUE(write_file_atomically(folder.path() + "/diary.entry", "not ours"));
  const auto live = LockedFile::acquire(path_of("live", ".draft"), 1s);

  EXPECT_FALSE(misses("0"));
  EXPECT_TRUE(misses("4"));
  EXPECT_FALSE(misses("0") || misses("3") || misses("4"));
  EXPECT_FALSE(fs::exists(path_of("1")) || fs::exists(path_of("dead", ".draft")));
  EXPECT_TRUE(fs::exists(path_of("live", ".draft")) && fs::exists(folder.path() + "/diary.entry"));
}

TEST_F(Cache, StaysWithinItsLimitUnderThreadsAndWithADamagedLedger) {
  cache = DiskCache(folder.path(), 1000);
  for (const char* ledger : {"", "nonsense", "-5 x", "0 0"}) {
    ASSERT_TRUE(write_file_atomically(folder.path() + "/tilewright.ledger", ledger));
    on_eight_threads([&](int thread) {
      for (int i = 0; i < 20; ++i) misses(std::to_string(i * thread % 31));
    });
    EXPECT_GT(stored_bytes(), 0U);
    EXPECT_LE(stored_bytes(), 1000U);
  }
}

TEST_F(Cache, DoesNotKeepAnEntryThatIsLargerThanItsLimit) {
  cache = DiskCache(folder.path(), 10);
  EXPECT_TRUE(misses("key"));
  EXPECT_TRUE(folder.files().empty());
}

TEST(LockedFile, AHolderThatNeverLetsGoLosesTheName) {
  const ScratchFolder folder;
  const std::string path = folder.path() + "/file";
  const auto stuck = LockedFile::acquire(path, 1s);
  EXPECT_FALSE(LockedFile::acquire_abandoned(path));
  const auto next = LockedFile::acquire(path, 10ms);
  if (!stuck || !next) FAIL();
  EXPECT_TRUE(next->write("next") && stuck->write("stuck"));
  stuck->remove();
  EXPECT_EQ(read_file(path), "next");
}

struct Nvrtc : Cache {
  std::string path;

  void SetUp() override {
    try {
      path = cuda::find_nvrtc({});
    } catch (const CompileError& error) {
      GTEST_SKIP() << error.what();
    }
  }
  cuda::Cubin build(const std::string& source, const char* architecture = "sm_90a") {
    return cuda::build_cubin(source, architecture, path, cache);
  }
};

TEST_F(Nvrtc, KeysCubinsOnSourceAndArchitecture) {
  const std::string source = R"(extern "C" __global__ void f(int* p) { *p = 1; })";
  const cuda::Cubin first = build(source);
  EXPECT_TRUE(first.binary.starts_with("\177ELF"));
  EXPECT_FALSE(first.cached);
  const cuda::Cubin again = build(source);
  EXPECT_TRUE(again.cached);
  EXPECT_EQ(again.binary, first.binary);
  EXPECT_EQ(again.log, first.log);
  EXPECT_FALSE(build(source, "sm_80").cached);
  EXPECT_FALSE(build(source + "\n").cached);
}

TEST_F(Nvrtc, RefusesBadSourceAndKeepsNothing) {
  EXPECT_THROW(build("nonsense"), CompileError);
  EXPECT_TRUE(folder.files().empty());
}

TEST_F(Nvrtc, ReportsSlowFormsForTheFunctionThatHasThem) {
  const std::string log = build(R"cuda(
    extern "C" __global__ void light(int* p) { *p = 1; }
    extern "C" __global__ void __launch_bounds__(1024, 2) spills(volatile int* p) {
      int x[48];
      for (int i = 0; i < 48; ++i) x[i] = p[i];
      for (int i = 0; i < 48; ++i) p[i] = x[47 - i];
    }
    extern "C" __global__ void unfenced(float* d, unsigned long long tile) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3},%4,%4,1,1,1,0,0;"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile));
    })cuda")
                              .log;
  const auto said = [&](const char* function) {
    std::string all;
    for (const std::string& line : cuda::read_ptxas_log(log, function).slow_forms) all += line;
    return all;
  };
  EXPECT_EQ(said("light"), "") << log;
  EXPECT_TRUE(said("spills").starts_with("ptxas spills")) << log;
  EXPECT_TRUE(said("unfenced").starts_with("ptxas: (C75")) << log;
  EXPECT_EQ(cuda::read_ptxas_log(log, "spills").registers, 32);
}

}  // namespace
}  // namespace tilewright
