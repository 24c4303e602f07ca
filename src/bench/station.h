// Checking and timing cases on one device.
#pragma once

#include "bench/cases.h"
#include "bench/cublas.h"
#include "bench/timing.h"

namespace tilewright::bench {

class Station {
 public:
  Station(Device& device, const Settings& settings, const Sensors& sensors);

  /// The fields of the case's row that say how it went: its `status` and `metrics`, or a `reason`
  /// and a `message`; and its `checks`. Throws an `Error` if the device may be of no more use.
  Json measure(const Case& c);

 private:
  class Contest;

  Json check_and_time(const Case& c);
  Json time_peer(Contest& contest, double own_us);

  Device& device_;
  const Settings& settings_;
  const Sensors& sensors_;
  Handle stream_;
  Timer timer_;
  std::optional<Cublas> peer_;
};

}  // namespace tilewright::bench
