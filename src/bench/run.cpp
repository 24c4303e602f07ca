#include "bench/run.h"

#include <fmt/format.h>

#include <cmath>
#include <filesystem>

#include "bench/fingerprint.h"
#include "bench/lock.h"
#include "bench/progress.h"
#include "bench/results.h"
#include "bench/service.h"
#include "support/files.h"

namespace tilewright::bench {
namespace {

namespace fs = std::filesystem;

/// For the driver to start, whatever a case is allowed.
constexpr double kStartSeconds = 120;

std::string lock_in(const std::string& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail(format("cannot make the folder {}: {}", folder, error.message()));
  if (fs::exists(fs::path(folder) / kResultsFileName) &&
      !fs::exists(fs::path(folder) / Journal::kFileName))
    fail(format("{} has results but no journal to resume from: choose another `--out`", folder));
  return folder + "/lock";
}

/// A worker's memory may have been overwritten by the kernel that it ran.
bool is_believable(const Json& outcome, const Case& c) {
  if (at(outcome, "/status") != "ok") return at(outcome, "/reason").is_string();
  const auto has_passed = [&](std::string_view check) {
    return !at(outcome, format("/checks/{}/results", check)).empty() &&
           at(outcome, format("/checks/{}/failure", check)).is_null();
  };
  if (!has_passed("before") || !c.job.is_timed) return has_passed("before");
  const Json& samples = at(outcome, "/metrics/samples_us");
  const auto is_time = [](const Json& us) { return us.is_number() && us > 0; };
  return has_passed("after") && std::all_of(samples.begin(), samples.end(), is_time) &&
         std::count(samples.begin(), samples.end(), at(outcome, "/metrics/latency_us")) > 0;
}

class Run {
 public:
  Run(const Plan& plan, const Settings& settings, const std::string& folder)
      : plan_(plan),
        settings_(settings),
        folder_(folder),
        machine_(consult("describe")),
        lock_(lock_in(folder), folder),
        journal_(folder, Journal::Write),
        events_(journal_.last_events()) {}

  int finish() {
    Json run = resumed();
    std::vector<Json> refused;
    std::vector<const Case*> pending;
    sort_out(refused, pending);
    if (!pending.empty()) run["health"] = claim_device();
    if (!pending.empty() || !refused.empty() || events_.empty()) {
      journal_.add_start(run);
      journal_.add(refused);
    }
    say(describe(plan_, settings_));
    if (!events_.empty()) say(format("resuming, with {} cases to run\n", pending.size()));
    measure(pending);
    worker_.reset();
    return write_results();
  }

 private:
  Json ask(const Json& request, double seconds) {
    if (!worker_) worker_.emplace([&] { return start_service(plan_, settings_); });
    return worker_->ask(request, seconds);
  }

  /// Without this answer, no case can run.
  Json consult(const char* request) {
    try {
      return ask(request, kStartSeconds);
    } catch (const Refusal& refusal) {
      fail(refusal.message);
    }
  }

  Json resumed() const {
    const Json fingerprint = fingerprint_of(plan_, settings_, machine_);
    const Json now = new_run(fingerprint, plan_.cases.size());
    Json run = events_.empty() ? now : journal_.run();
    const std::vector<std::string> changes = differences(at(run, "/fingerprint"), fingerprint);
    if (!changes.empty()) {
      fail(
          format("{} holds a run with another fingerprint:\n  {}\nhint: choose another `--out`; "
                 "`tilewright report` merges and compares runs",
                 folder_, fmt::join(changes, "\n  ")));
    }
    if (!events_.empty()) {
      run["resumed"].push_back(
          {{"started_at", now["started_at"]}, {"hostname", now["hostname"]}, {"env", now["env"]}});
    }
    run["limits"] = at(machine_, "/limits");
    return run;
  }

  void sort_out(std::vector<Json>& refused, std::vector<const Case*>& pending) const {
    for (const Case& c : plan_.cases) {
      const auto last = events_.find(c.id);
      if (const std::optional<Refusal> refusal = refusal_in_plan(c, settings_)) {
        if (last == events_.end())
          refused.push_back(row_of(c, settings_.protocol, unsupported(*refusal)));
      } else if (last == events_.end() || last->second != "ok") {
        pending.push_back(&c);
      }
    }
    // A case that took the last run down with it must not keep the others from their turn.
    std::stable_partition(pending.begin(), pending.end(),
                          [&](const Case* c) { return !events_.contains(c->id); });
  }

  Json claim_device() {
    const std::string name = text_of(machine_["hardware"]["name"]);
    // Not under TMPDIR, which batch systems give each job its own of.
    if (const Json& uuid = at(machine_, "/hardware/uuid"); uuid.is_string())
      device_lock_.emplace(format("/tmp/tilewright-{}.lock", text_of(uuid)), "the " + name);
    Json health = consult("inspect");
    if (health.contains("objection"))
      fail(format("the {} is not fit to measure on: {}", name, text_of(health["objection"])));
    return health;
  }

  void measure(const std::vector<const Case*>& pending) {
    Progress progress(pending);
    for (const Case* c : pending) {
      if (caught_signal() != 0) return;
      progress.start(*c);
      const Refusal cut{"interrupted", "the run ended during this case"};
      journal_.add({row_of(*c, settings_.protocol, failed(cut))}, "running");
      const Json row = row_of(*c, settings_.protocol, outcome_of(*c));
      journal_.add({row});
      progress.end(*c, row);
    }
  }

  Json outcome_of(const Case& c) {
    try {
      if (!worker_) ask("describe", kStartSeconds);
      Json outcome = ask(&c - plan_.cases.data(), settings_.timeout_seconds);
      if (is_believable(outcome, c)) return outcome;
      throw Refusal{"failed", "the worker's answer contradicts itself"};
    } catch (const Refusal& refusal) {
      worker_.reset();
      return failed(refusal);
    }
  }

  int write_results() const {
    const std::string path = format("{}/{}", folder_, kResultsFileName);
    for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
      const std::string name = entry.path().filename();
      if (name.starts_with(kResultsFileName) && name.ends_with(".tmp")) fs::remove(entry);
    }
    const Json results = results_of(journal_);
    if (!write_file_atomically(path, dump(results, 1) + "\n")) {
      fail(
          format("cannot write {}\nhint: the journal has every finished case. Make space, and run "
                 "the same command again",
                 path));
    }
    std::map<std::string, size_t> counts;
    for (const Json& row : results["rows"]) ++counts[text_of(at(row, "/status"))];
    const size_t left = plan_.cases.size() - results["rows"].size();
    say(format("{} ok, {} unsupported, {} failed{}: {}\n", counts["ok"], counts["unsupported"],
               counts["error"], left > 0 ? format(", {} not reached", left) : "", path));
    for (const Json& row : results["rows"]) {
      if (at(row, "/testlist") == "validate" && at(row, "/status") == "unsupported")
        say(format("warning: {} was not checked: {}\n", printable(at(row, "/op/name")),
                   printable(at(row, "/message"))));
    }
    if (caught_signal() != 0) return 128 + caught_signal();
    return counts["error"] > 0 ? 1 : 0;
  }

  const Plan& plan_;
  const Settings& settings_;
  std::string folder_;
  std::optional<Worker> worker_;
  Json machine_;
  Lock lock_;
  Journal journal_;
  std::map<std::string, std::string> events_;  ///< Of earlier starts.
  std::optional<Lock> device_lock_;
};

}  // namespace

int run(const Plan& plan, const Settings& settings, const std::string& folder) {
  catch_signals();
  return Run(plan, settings, folder).finish();
}

}  // namespace tilewright::bench
