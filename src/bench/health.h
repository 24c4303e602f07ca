// Whether a device is fit to be measured on, before a run and during it.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <thread>

#include "bench/json.h"

namespace tilewright::bench {

/// These know nothing, as for a CPU. Any thread may read them.
class Sensors {
 public:
  enum Gauge : uint8_t {
    Processes,  ///< With a context. They are only counted, since a container hides their numbers.
    Utilisation,
    EccIsOn,
    CorrectedErrors,
    UncorrectedErrors,
    RemappingIsDue,  ///< Bad rows of memory wait for a reset, or cannot be replaced.
    PcieReplays,
    Megahertz,
    BoostMegahertz,
    IsCapped,  ///< By power or heat.
    Celsius,
    Milliwatts,
  };

  virtual ~Sensors() = default;
  virtual std::optional<int64_t> read(Gauge /*gauge*/) const { return std::nullopt; }
  virtual std::optional<std::string> driver_version() const { return std::nullopt; }
};

/// Through NVML, if that can be loaded and knows the GPU.
std::unique_ptr<Sensors> sensors_of(const std::string& uuid);

/// Before this process has a context. Gives the readings, and an `objection` if there is one. It
/// reads until the device has been idle twice, `interval` apart, or it has tried five times.
Json inspect(const Sensors& sensors, bool allows_busy, std::chrono::milliseconds interval);

/// Calls a function at once, then at each period on a thread of its own, and last at its own end.
class Poller {
 public:
  Poller(std::chrono::milliseconds period, std::function<void()> poll);
  ~Poller();

 private:
  std::function<void()> poll_;
  std::mutex mutex_;
  std::condition_variable ends_;
  bool has_ended_ = false;
  std::thread thread_;
};

/// The clocks while some samples were taken.
struct Clocks {
  std::optional<int64_t> least_megahertz, boost_megahertz, most_celsius, most_milliwatts;
  std::optional<bool> was_throttled;

  void read(const Sensors& sensors);
  Json json() const;
};

/// Who else was there during a case, and what went wrong in memory.
struct Company {
  std::optional<int64_t> foreign_processes, uncorrected_errors;

  /// This process must have its context.
  void read(const Sensors& sensors);
  /// Why the case's times cannot be trusted.
  std::optional<std::string> objection(bool allows_busy) const;
};

/// The string `unknown` for nothing.
template <class T>
Json or_unknown(const std::optional<T>& value) {
  return value ? Json(*value) : Json("unknown");
}

}  // namespace tilewright::bench
