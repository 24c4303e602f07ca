// The differential fuzzer. With no arguments it runs the quick slice that CI does.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <map>
#include <mutex>
#include <thread>

#include "ir/print.h"
#include "simplifier.h"
#include "support/check.h"
#include "trial.h"

namespace tilewright::fuzz {
namespace {

constexpr std::string_view kUsage = R"(usage: tilewright_fuzz [options]
  --seed N         the first seed (0)
  --programs N     how many programs to try (40)
  --expressions N  how many expressions to simplify (20000)
  --target T       sim, or cuda, which only compiles if there is no GPU. Without an
                   architecture, both sm_90a and sm_80 (sim)
  --jobs N         threads (1)
  --reduce         make each failing program small, and print it
)";

struct Settings {
  uint64_t seed = 0;
  uint64_t programs = 40;
  uint64_t expressions = 20000;
  uint64_t jobs = 1;
  std::string target = "sim";
  bool reduces = false;
};

std::optional<Settings> parse(const std::vector<std::string>& words) {
  Settings settings;
  const std::map<std::string, uint64_t*> numbers = {{"--seed", &settings.seed},
                                                    {"--programs", &settings.programs},
                                                    {"--expressions", &settings.expressions},
                                                    {"--jobs", &settings.jobs}};
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& option = words[i];
    if (option == "--reduce") {
      settings.reduces = true;
    } else if (++i == words.size()) {
      return std::nullopt;
    } else if (option == "--target") {
      settings.target = words[i];
    } else if (numbers.contains(option) &&
               words[i].find_first_not_of("0123456789") == std::string::npos) {
      *numbers.at(option) = std::strtoull(words[i].c_str(), nullptr, 10);
    } else {
      return std::nullopt;
    }
  }
  return settings;
}

/// What this thread is doing, for the handler of a crash to say.
thread_local std::string activity;

void report_crash(int signal) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, activity.data(), activity.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

class Campaign {
 public:
  explicit Campaign(Settings settings)
      : settings_(std::move(settings)), targets_{settings_.target} {
    if (settings_.target.find(':') != std::string::npos) return;
    targets_ = {settings_.target + ":sm_90a", settings_.target + ":sm_80"};
  }

  /// Returns whether nothing failed.
  bool run() {
    for_each_seed(settings_.expressions, [&](uint64_t seed) {
      const std::string problem = check_simplifier(seed);
      count(problem.empty() ? "expressions right" : "expressions wrong");
      if (!problem.empty()) fail(format("expression {}: {}", seed, problem));
    });
    for_each_seed(settings_.programs, [&](uint64_t seed) { try_program(seed); });
    for (const auto& [what, number] : counts_) fmt::print("{:8} {}\n", number, what);
    return passed_;
  }

 private:
  void for_each_seed(uint64_t total, FunctionRef<void(uint64_t)> visit) {
    std::atomic<uint64_t> next = 0;
    const auto work = [&] {
      for (uint64_t i = next++; i < total; i = next++) {
        const uint64_t seed = settings_.seed + i;
        activity = format("stopped in seed {}\n", seed);
        try {
          visit(seed);
        } catch (const std::exception& error) {
          fail(format("seed {}: {}", seed, error.what()));
        }
      }
    };
    std::vector<std::thread> others;
    while (others.size() + 1 < settings_.jobs) others.emplace_back(work);
    work();
    for (std::thread& other : others) other.join();
  }

  void try_program(uint64_t seed) {
    constexpr std::string_view kNames[] = {"right",   "compiled", "too large", "wrong",
                                           "refused", "faulted",  "hit a bug"};
    const Sample sample = generate(seed);
    const auto expected = expected_results(sample);
    if (!expected) return count("programs unspecified");
    count("programs");
    for (const std::string& feature : sample.features) count("programs with " + feature);
    for (const std::string& target : targets_) {
      Verdict verdict = judge(sample, *expected, target);
      count(format("{} {}", target, kNames[verdict.kind]));
      if (!verdict.failed()) continue;
      const std::string text =
          settings_.reduces ? "\n" + print(reduce(seed, target, verdict).program) : "";
      fail(format("seed {} on {} {}: {}{}", seed, target, kNames[verdict.kind], verdict.detail,
                  text));
    }
  }

  void count(const std::string& what) {
    const std::lock_guard lock(mutex_);
    ++counts_[what];
  }

  void fail(const std::string& report) {
    const std::lock_guard lock(mutex_);
    passed_ = false;
    fmt::print("{}\n", report);
    std::fflush(stdout);
  }

  Settings settings_;
  std::vector<std::string> targets_;
  std::mutex mutex_;
  std::map<std::string, int64_t> counts_;
  bool passed_ = true;
};

}  // namespace
}  // namespace tilewright::fuzz

int main(int argc, char** argv) {
  using namespace tilewright::fuzz;
  const std::optional<Settings> settings = parse({argv + 1, argv + argc});
  if (!settings) {
    fmt::print(stderr, "{}", kUsage);
    return 2;
  }
  for (const int signal : {SIGSEGV, SIGABRT, SIGFPE, SIGINT, SIGTERM})
    std::signal(signal, report_crash);
  return Campaign(*settings).run() ? 0 : 1;
}
