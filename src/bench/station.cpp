#include "bench/station.h"

#include <deque>

#include "bench/check.h"
#include "bench/hardware.h"
#include "bench/plan.h"
#include "bench/results.h"

namespace tilewright::bench {
namespace {

/// The rest is for kernels, graphs and the peer's workspace.
constexpr double kUsableShare = 0.9;
constexpr double kMostCheckedWhole = 1 << 24;
constexpr int64_t kSamplesOfValidation = 4096;

using Calls = std::vector<std::function<void()>>;

}  // namespace

/// A case's copies of its tensors, on which one contender after another is checked and timed.
class Station::Contest {
 public:
  struct Result {
    Json checks;
    std::optional<std::string> failure;
    Timing timing;
  };

  Contest(const Case& c, Station& station) : station_(station), job_(c.job) {
    const int copies = job_.is_timed ? copies_for(station.settings_.protocol, c.cost) : 1;
    for (int seed = 0; seed < copies; ++seed)
      trials.emplace_back(job_, seed, station.device_, station.stream_.get());
  }

  /// There is a call for each trial. The last trial's is checked, being the last that is timed.
  /// The calls give the results of the steps from `first_step` on.
  Result enter(const Calls& calls, size_t first_step = 0) {
    const Subject subject{static_cast<int>(calls.size()),
                          [&] { std::ranges::for_each(calls, &std::function<void()>::operator()); },
                          [&] { std::ranges::for_each(trials, &Trial::refill); },
                          [&] { trials.back().poison_results(); }};
    subject.enqueue();  // It compiles and allocates.
    subject.restore();
    subject.poison();
    calls.back()();
    if (!check_) check_.emplace(trials.back(), samples());

    Result result;
    const auto passes = [&](const char* when) {
      const Json& record = result.checks[when] = check_->look(first_step);
      if (record.contains("failure"))
        result.failure = format("{} timing, {}", when, text_of(record["failure"]));
      return !result.failure;
    };
    if (!passes("before") || !job_.is_timed) return result;
    result.timing = station_.timer_.time(station_.settings_.protocol, subject);
    passes("after");
    return result;
  }

  std::deque<Trial> trials;

 private:
  int64_t samples() const {
    if (job_.is_timed) return station_.settings_.samples;
    const double elements = trials[0].reference(0).outcomes[0].elements();
    return elements <= kMostCheckedWhole ? INT64_MAX : kSamplesOfValidation;
  }

  Station& station_;
  const Job& job_;
  std::optional<Check> check_;
};

Station::Station(Device& device, const Settings& settings, const Sensors& sensors)
    : device_(device),
      settings_(settings),
      sensors_(sensors),
      stream_(device.create_stream()),
      timer_(device, stream_.get(), sensors) {}

Json Station::measure(const Case& c) {
  const double usable = kUsableShare * free_bytes(device_.id());
  if (const auto refusal = refusal_for_memory(c, settings_, usable, "90% of the free memory"))
    return unsupported(*refusal);

  Json outcome;
  Company company;
  try {
    const Poller poller(std::chrono::seconds(1), [&] { company.read(sensors_); });
    outcome = check_and_time(c);
  } catch (const ArgumentError& error) {
    return unsupported({"invalid_args", format("{}: {}", c.place, message_of(error))});
  }
  if (outcome["status"] != "ok" || !c.job.is_timed) return outcome;
  if (const auto objection = company.objection(settings_.allows_busy))
    outcome.update(failed({"contaminated", *objection}));
  else
    outcome["metrics"]["telemetry"]["foreign_processes"] = or_unknown(company.foreign_processes);
  return outcome;
}

Json Station::check_and_time(const Case& c) {
  Contest contest(c, *this);
  Calls ours;
  for (Trial& trial : contest.trials) ours.emplace_back([&trial] { trial.run(); });
  const auto [checks, failure, timing] = contest.enter(ours);
  Json outcome = failure ? failed({"check_failed", *failure})
                         : Json{{"status", "ok"}, {"metrics", Json::object()}};
  outcome["checks"] = checks;
  if (failure || !c.job.is_timed) return outcome;

  const double us = timing.median_us();
  const bool is_gpu = device_.id().kind == DeviceId::Cuda;
  Json& metrics = outcome["metrics"] = {
      {"latency_us", us},
      {"samples_us", timing.samples_us},
      {"gbps", c.cost.moved_bytes / us * 1e-3},
      {"cuda_graph", is_gpu},
      {"memory_bytes", contest.trials[0].allocated_bytes() * contest.trials.size()},
      {"telemetry", timing.clocks.json()}};
  metrics["telemetry"]["attempts"] = timing.attempts;
  if (c.cost.flops > 0) metrics["tflops"] = c.cost.flops / us * 1e-6;
  if (is_gpu && settings_.times_peer && Cublas::competes_for(c.job))
    metrics["peer"] = time_peer(contest, us);
  return outcome;
}

Json Station::time_peer(Contest& contest, double own_us) {
  Json peer{{"backend", "cublaslt"}};
  try {
    if (!peer_) peer_.emplace(settings_, device_);
    Calls calls;
    for (Trial& trial : contest.trials) {
      trial.drop_workspaces();
      calls.push_back(peer_->bind(trial));
    }
    const auto [checks, failure, timing] =
        contest.enter(calls, contest.trials[0].job().steps.size() - 1);
    if (failure) fail(*failure);
    peer.update({{"latency_us", timing.median_us()},
                 {"samples_us", timing.samples_us},
                 {"ratio", timing.median_us() / own_us},
                 {"with_our_quantiser", Cublas::needs_quantiser(contest.trials[0].job())},
                 {"throttled", or_unknown(timing.clocks.was_throttled)}});
  } catch (const Error& error) {
    peer["message"] = message_of(error);
    device_.synchronize(stream_.get());  // It throws if the fault has broken the context.
  }
  return peer;
}

}  // namespace tilewright::bench
