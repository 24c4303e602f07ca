// What the runner makes of a device's readings, with sensors that say what a test wants.
#include <gtest/gtest.h>

#include <map>

#include "bench/progress.h"
#include "bench/station.h"

namespace tilewright::bench {
namespace {

using enum Sensors::Gauge;

/// Each gauge goes through its values, and stays at the last.
class Scripted final : public Sensors {
 public:
  Scripted(std::initializer_list<std::pair<const Gauge, std::vector<int64_t>>> script)
      : script_(script) {}

  std::optional<int64_t> read(Gauge gauge) const override {
    const std::lock_guard lock(mutex_);
    if (!script_.contains(gauge)) return std::nullopt;
    std::vector<int64_t>& values = script_[gauge];
    const int64_t value = values[0];
    if (values.size() > 1) values.erase(values.begin());
    return value;
  }

 private:
  mutable std::mutex mutex_;
  mutable std::map<Gauge, std::vector<int64_t>> script_;
};

std::string objection(const Sensors& sensors, bool allows_busy = false) {
  return inspect(sensors, allows_busy, {}).value("objection", "");
}

Json measure(const Sensors& sensors, const Settings& settings) {
  const Json entry{{"type", "rms_norm"}, {"args", {{"x", "fp32[4,128]"}, {"eps", 1e-6}}}};
  return Station(Device::get({}), settings, sensors).measure(read_case(entry, "", ""));
}

TEST(Health, ABusyOrFaultyDeviceIsRefused) {
  EXPECT_TRUE(objection(Scripted{{Processes, {2}}}).starts_with("2 other processes"));
  EXPECT_TRUE(objection(Scripted{{Utilisation, {40}}}).starts_with("it is 40% busy"));
  EXPECT_EQ(objection(Scripted{{Utilisation, {40, 10, 0}}}), "");
  EXPECT_NE(objection(Scripted{{Utilisation, {0, 0, 9, 0, 9, 0}}}), "");
  EXPECT_EQ(objection(Scripted{{Processes, {2}}}, true), "");
  EXPECT_NE(objection(Scripted{{UncorrectedErrors, {1}}}, true), "");
  EXPECT_NE(objection(Scripted{{RemappingIsDue, {1}}}), "");
}

TEST(Health, WhatIsNotReportedIsUnknown) {
  for (const Json& reading : inspect(*sensors_of("GPU-0"), false, {}))
    EXPECT_EQ(reading, "unknown");
  const Json outcome = measure(Scripted{{Processes, {0}}}, {.protocol = "graph"});
  EXPECT_EQ(at(outcome, "/metrics/telemetry/foreign_processes"), "unknown");
  EXPECT_EQ(at(outcome, "/metrics/telemetry/throttled"), "unknown");
}

TEST(Health, AVisitorContaminatesACase) {
  const Json outcome = measure(Scripted{{Processes, {1, 2}}}, {.protocol = "graph"});
  EXPECT_EQ(outcome["reason"], "contaminated");
  EXPECT_TRUE(outcome["metrics"].empty());
  const Json allowed =
      measure(Scripted{{Processes, {2, 1}}}, {.protocol = "graph", .allows_busy = true});
  EXPECT_EQ(at(allowed, "/metrics/telemetry/foreign_processes"), 1);
}

TEST(Health, OnlyACappedAndSlowClockIsRetried) {
  const auto attempts = [](int64_t megahertz, std::vector<int64_t> capped) {
    const Scripted sensors{{Megahertz, {megahertz}}, {BoostMegahertz, {1000}}, {IsCapped, capped}};
    return at(measure(sensors, {}), "/metrics/telemetry/attempts");
  };
  EXPECT_EQ(attempts(984, {1}), 4);
  EXPECT_EQ(attempts(984, {1, 0}), 2);
  EXPECT_EQ(attempts(985, {1}), 1);
}

TEST(Timing, IsTheSixthSmallestOfTen) {
  EXPECT_EQ((Timing{{9, 3, 10, 1, 7, 5, 2, 8, 6, 4}}).median_us(), 6);
}

TEST(Forecast, AllowsForLargerCasesToCome) {
  std::vector<double> sizes(100);
  std::iota(sizes.begin(), sizes.end(), 1);
  Forecast forecast(sizes);
  EXPECT_FALSE(forecast.seconds_left());
  for (const double size : std::span(sizes).first(60)) forecast.add(size, 1 + size / 10);
  EXPECT_NEAR(*forecast.seconds_left(), 40 + 322, 50);
}

}  // namespace
}  // namespace tilewright::bench
