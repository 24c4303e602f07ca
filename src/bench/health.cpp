#include "bench/health.h"

namespace tilewright::bench {
namespace {

using enum Sensors::Gauge;
using Reading = std::optional<int64_t>;

constexpr double kThrottledShare = 0.985;

std::optional<std::string> business(const Sensors& sensors) {
  if (const Reading count = sensors.read(Processes); count > 0)
    return format("{} other process{} using it", *count, count == 1 ? " is" : "es are");
  if (const Reading percent = sensors.read(Utilisation); percent > 0)
    return format("it is {}% busy", *percent);
  return std::nullopt;
}

}  // namespace

Json inspect(const Sensors& sensors, bool allows_busy, std::chrono::milliseconds interval) {
  std::optional<std::string> busy;
  const bool can_tell = sensors.read(Processes) || sensors.read(Utilisation);
  for (int readings = 0, idle = 0; readings < 5 && idle < 2 && can_tell && !allows_busy;
       ++readings) {
    if (readings > 0) std::this_thread::sleep_for(interval);
    const std::optional<std::string> now = business(sensors);
    idle = now ? 0 : idle + 1;
    if (now || idle == 2) busy = now;
  }

  Json health{{"processes", or_unknown(sensors.read(Processes))},
              {"utilisation_percent", or_unknown(sensors.read(Utilisation))},
              {"ecc_is_on", or_unknown(sensors.read(EccIsOn))},
              {"corrected_errors", or_unknown(sensors.read(CorrectedErrors))},
              {"uncorrected_errors", or_unknown(sensors.read(UncorrectedErrors))},
              {"remapping_is_due", or_unknown(sensors.read(RemappingIsDue))},
              {"pcie_replays", or_unknown(sensors.read(PcieReplays))},
              {"celsius", or_unknown(sensors.read(Celsius))}};
  if (sensors.read(UncorrectedErrors) > 0 || sensors.read(RemappingIsDue) > 0) {
    health["objection"] =
        "its memory has had errors that ECC could not correct. See `nvidia-smi -q`";
  } else if (busy) {
    health["objection"] =
        *busy + ". Wait; or start a new run with another `--device`, or `--allow-busy`";
  }
  return health;
}

Poller::Poller(std::chrono::milliseconds period, std::function<void()> poll)
    : poll_(std::move(poll)) {
  poll_();
  thread_ = std::thread([this, period] {
    std::unique_lock lock(mutex_);
    while (!ends_.wait_for(lock, period, [&] { return has_ended_; })) poll_();
  });
}

Poller::~Poller() {
  {
    const std::lock_guard lock(mutex_);
    has_ended_ = true;
  }
  ends_.notify_one();
  thread_.join();
  poll_();
}

void Clocks::read(const Sensors& sensors) {
  if (!boost_megahertz) boost_megahertz = sensors.read(BoostMegahertz);
  const Reading now = sensors.read(Megahertz);
  const Reading is_capped = sensors.read(IsCapped);
  if (now) least_megahertz = std::min(*now, least_megahertz.value_or(*now));
  most_celsius = std::max(most_celsius, sensors.read(Celsius));
  most_milliwatts = std::max(most_milliwatts, sensors.read(Milliwatts));
  if (!now || !is_capped || !boost_megahertz) return;
  const bool is_slow =
      static_cast<double>(*now) < kThrottledShare * static_cast<double>(*boost_megahertz);
  was_throttled = was_throttled.value_or(false) || (*is_capped != 0 && is_slow);
}

Json Clocks::json() const {
  return {{"throttled", or_unknown(was_throttled)},
          {"least_sm_mhz", or_unknown(least_megahertz)},
          {"boost_sm_mhz", or_unknown(boost_megahertz)},
          {"most_celsius", or_unknown(most_celsius)},
          {"most_milliwatts", or_unknown(most_milliwatts)}};
}

void Company::read(const Sensors& sensors) {
  // A list without even this process is one that hides them.
  if (const Reading count = sensors.read(Processes); count > 0)
    foreign_processes = std::max(foreign_processes.value_or(0), *count - 1);
  uncorrected_errors = std::max(uncorrected_errors, sensors.read(UncorrectedErrors));
}

std::optional<std::string> Company::objection(bool allows_busy) const {
  if (uncorrected_errors > 0) return "the GPU's memory had an error that ECC could not correct";
  if (foreign_processes > 0 && !allows_busy) return "another process was using the GPU";
  return std::nullopt;
}

}  // namespace tilewright::bench
