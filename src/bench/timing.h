// The two protocols by which a call is timed.
#pragma once

#include "bench/health.h"
#include "bench/job.h"

namespace tilewright::bench {

/// How many sets of inputs the protocol goes through.
int copies_for(std::string_view protocol, const Cost& cost);

struct Subject {
  int calls = 1;
  std::function<void()> enqueue;  ///< All the calls. It must allocate nothing.
  std::function<void()>
      restore;                   ///< Before each sample: undoes what the calls did to their inputs.
  std::function<void()> poison;  ///< Before the last sample, whose results are checked.
};

struct Timing {
  std::vector<double> samples_us;  ///< Of one call, in the order that they were taken.
  int attempts = 1;
  Clocks clocks;

  /// The upper of two middle ones.
  double median_us() const;
};

class Timer {
 public:
  Timer(Device& device, Stream stream, const Sensors& sensors);

  Timing time(std::string_view protocol, const Subject& subject);

 private:
  Timing october(const Handle& graph, const Subject& subject);
  Timing in_rotation(const Handle& graph, const Subject& subject);
  Timing sample(const Handle& graph, const Subject& subject, int count,
                const std::function<void(int)>& before_each);
  // A CPU has no queue to hold up, and needs no rest.
  void hold_up(double milliseconds);
  void rest(double microseconds) const;

  Device& device_;
  Stream stream_;
  const Sensors& sensors_;
  size_t flush_bytes_;
  Handle flushed_;
  double spins_per_millisecond_ = 0;
  bool is_warm_ = false;
};

}  // namespace tilewright::bench
