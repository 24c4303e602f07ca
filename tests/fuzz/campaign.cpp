#include "campaign.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <map>
#include <mutex>
#include <thread>

#include "cpu/processor.h"
#include "ir/print.h"
#include "layouts.h"
#include "simplifier.h"
#include "support/check.h"
#include "trial.h"

namespace tilewright::fuzz {
namespace {

constexpr double kSlowSeconds = 20;
constexpr double kSecondsBetweenProgress = 30;

/// The least share of the programs that must have a feature, as one in so many.
constexpr std::pair<const char*, int> kLeastShares[] = {
    {"a gemm", 3}, {"a pipeline", 3}, {"thread-level code", 5}};

/// What this thread is doing, for the handler of a crash to say.
thread_local std::string last_words;

void report_crash(int signal) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, last_words.data(), last_words.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

/// One thread's current seed. Times count from the start of the campaign.
struct Job {
  bool finished = false;
  uint64_t seed = 0;
  double seed_start = 0;
  std::string stage;
  double stage_start = 0;
  bool reported = false;
};

class Campaign {
 public:
  explicit Campaign(const Settings& settings) : settings_(settings), targets_{settings.target} {
    if (settings.target.find(':') != std::string::npos) return;
    targets_ = {settings.target + ":sm_90a", settings.target + ":sm_80"};
    if (settings.target != "cpu") return;
    targets_.clear();
    for (size_t variant = 0; variant < Cpu::kNames.size(); ++variant) {
      if (cpu::host_cpu().has(static_cast<Cpu::Variant>(variant)))
        targets_.push_back(format("cpu:{}", Cpu::kNames[variant]));
    }
  }

  bool run() {
    try_each("expression", settings_.expressions, check_simplifier);
    try_each("layout", settings_.layouts, check_layouts);
    for_each_seed("program", settings_.programs, [&](Job& job) { try_program(job); });
    return summarize();
  }

 private:
  double now() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  bool must_stop() const {
    return failures_ >= settings_.failures ||
           (settings_.seconds != 0 && now() >= static_cast<double>(settings_.seconds));
  }

  void try_each(std::string_view what, uint64_t total, std::string (*check)(uint64_t seed)) {
    for_each_seed(what, total, [&](const Job& job) {
      const std::string problem = check(job.seed);
      count(format("{}s {}", what, problem.empty() ? "right" : "wrong"));
      if (!problem.empty()) fail(format("{} {}: {}", what, job.seed, problem));
    });
  }

  void for_each_seed(std::string_view what, uint64_t total, FunctionRef<void(Job&)> visit) {
    std::atomic<uint64_t> next = 0;
    const auto work = [&](Job& job) {
      for (uint64_t i = next++; i < total && !must_stop(); i = next++) {
        update(job, {.seed = settings_.seed + i, .seed_start = now(), .stage_start = now()});
        last_words = format("stopped in {} {}\n", what, job.seed);
        try {
          visit(job);
        } catch (const std::exception& error) {
          fail(format("{} {}: {}", what, job.seed, error.what()));
        }
      }
      update(job, {.finished = true});
      job_finished_.notify_one();
    };
    std::vector<Job> jobs(settings_.jobs, {.seed_start = now()});
    std::vector<std::thread> threads;
    for (Job& job : jobs) threads.emplace_back(work, std::ref(job));
    watch(what, jobs);
    for (std::thread& thread : threads) thread.join();
  }

  /// Until the jobs have finished, reports progress and slow seeds. A job cannot be interrupted, so
  /// one that outlasts the campaign ends the process.
  void watch(std::string_view what, std::vector<Job>& jobs) {
    std::unique_lock lock(mutex_);
    const auto all_finished = [&] { return std::ranges::all_of(jobs, &Job::finished); };
    double last_progress = now();
    double last_going = now();
    while (!job_finished_.wait_for(lock, std::chrono::seconds(1), all_finished)) {
      const bool gives_up = now() - last_going > kSlowSeconds;
      if (!must_stop()) last_going = now();
      for (Job& job : jobs) {
        const bool is_news = !job.reported && now() - job.seed_start > kSlowSeconds;
        if (job.finished || !(is_news || gives_up)) continue;
        job.reported = true;
        say(format("{} {} has taken {:.0f} s, the last {:.0f} s {}", what, job.seed,
                   now() - job.seed_start, now() - job.stage_start, job.stage));
      }
      if (gives_up) {
        summarize();
        std::_Exit(1);
      }
      if (now() - last_progress < kSecondsBetweenProgress) continue;
      last_progress = now();
      say(format("after {:.0f} s: {} programs passed, {} failures", now(), passed_,
                 failures_.load()));
    }
  }

  void try_program(Job& job) {
    const auto enter = [&](std::string stage) {
      last_words = format("stopped in program {}, {}\n", job.seed, stage);
      const std::lock_guard lock(mutex_);
      seconds_[job.stage] += now() - job.stage_start;
      job.stage = std::move(stage);
      job.stage_start = now();
    };
    count("programs tried");
    enter("generating");
    const Sample sample = generate(job.seed);
    enter("evaluating");
    const auto expected = expected_results(sample);
    if (!expected) return count("programs unspecified");

    Forms forms;
    bool passes = true;
    for (const std::string& target : targets_) {
      const auto announce = [&](std::string_view stage) { enter(format("{} {}", stage, target)); };
      Verdict verdict = judge(sample, *expected, target, announce);
      count(format("{} {}", target, verdict.name()));
      forms |= verdict.forms;
      passes &= verdict.kind <= Verdict::Compiled;
      if (!verdict.failed()) continue;
      const std::string text =
          settings_.reduces ? "\n" + print(reduce(job.seed, target, verdict, announce).program)
                            : "";
      fail(format("program {} on {} {}: {}{}", job.seed, target, verdict.name(), verdict.detail,
                  text));
    }
    enter("");
    if (passes) count_passed(sample, forms);
  }

  void count_passed(const Sample& sample, const Forms& forms) {
    const std::lock_guard lock(mutex_);
    ++passed_;
    for (const std::string& feature : sample.features) ++features_[feature];
    for (int form = 0; form < kForms; ++form) forms_[form] += forms[form] ? 1 : 0;
  }

  /// No job may be counting meanwhile. Returns whether nothing failed or fell short.
  bool summarize() {
    bool is_short = false;
    const auto row = [&](uint64_t number, std::string_view what, bool is_enough) {
      const double share = static_cast<double>(number) / std::max<double>(passed_, 1);
      say(format("{:8} {:5.1f}%  {}{}", number, 100 * share, what, is_enough ? "" : "  TOO FEW"));
      is_short |= !is_enough;
    };
    std::map<std::string, uint64_t> least;
    for (const auto& [feature, one_in] : kLeastShares) {
      features_.try_emplace(feature);
      if (settings_.each_form != 0) least[feature] = (passed_ + one_in - 1) / one_in;
    }
    say("Programs that passed, with");
    for (const auto& [feature, number] : features_) row(number, feature, number >= least[feature]);
    say("Programs that passed, lowered to");
    for (int form = 0; form < kForms; ++form)
      row(forms_[form], describe(static_cast<Form>(form)), forms_[form] >= settings_.each_form);
    say("Seconds of all jobs");
    seconds_.erase("");
    for (const auto& [stage, seconds] : seconds_) say(format("{:8.1f} {}", seconds, stage));
    say("Results");
    for (const auto& [what, number] : counts_) say(format("{:8} {}", number, what));
    say(format("{} programs passed on every target, with {} failures, in {:.1f} s", passed_,
               failures_.load(), now()));
    return failures_ == 0 && !is_short;
  }

  void update(Job& job, Job state) {
    const std::lock_guard lock(mutex_);
    job = std::move(state);
  }

  void count(const std::string& what) {
    const std::lock_guard lock(mutex_);
    ++counts_[what];
  }

  void fail(const std::string& report) {
    ++failures_;
    say(report);
  }

  static void say(std::string_view line) {
    fmt::print("{}\n", line);
    std::fflush(stdout);
  }

  const Settings& settings_;
  std::vector<std::string> targets_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::atomic<uint64_t> failures_ = 0;
  std::condition_variable job_finished_;
  std::mutex mutex_;  ///< Guards the jobs, and all that follows.
  uint64_t passed_ = 0;
  std::map<std::string, uint64_t> counts_;
  std::map<std::string, uint64_t> features_;
  std::array<uint64_t, kForms> forms_{};
  std::map<std::string, double> seconds_;  ///< By stage.
};

}  // namespace

bool run_campaign(const Settings& settings) {
  for (const int signal : {SIGSEGV, SIGABRT, SIGFPE}) std::signal(signal, report_crash);
  return Campaign(settings).run();
}

}  // namespace tilewright::fuzz
