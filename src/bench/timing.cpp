#include "bench/timing.h"

#include <algorithm>

#include "bench/chores.h"
#include "bench/hardware.h"

namespace tilewright::bench {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

int copies_for(std::string_view protocol, const Cost& cost) {
  constexpr double kRotatedBytes = 200 << 20;  // Four times an H100's L2 cache.
  if (protocol != "graph") return 1;
  return static_cast<int>(
      std::clamp(1 + kRotatedBytes / (cost.moved_bytes + cost.idle_bytes), 1.0, 48.0));
}

double Timing::median_us() const {
  std::vector<double> sorted = samples_us;
  std::ranges::sort(sorted);
  return sorted.at(sorted.size() / 2);
}

Timer::Timer(Device& device, Stream stream, const Sensors& sensors)
    : device_(device),
      stream_(stream),
      sensors_(sensors),
      flush_bytes_(cache_bytes(device.id())),
      flushed_(device.allocate(flush_bytes_)) {}

Timing Timer::time(std::string_view protocol, const Subject& subject) {
  const Handle graph = device_.capture(stream_, subject.enqueue);
  return protocol == "graph" ? in_rotation(graph, subject) : october(graph, subject);
}

Timing Timer::october(const Handle& graph, const Subject& subject) {
  for (int i = 0; i < 5; ++i) device_.replay(graph, stream_);
  for (const auto end = Clock::now() + (is_warm_ ? 25ms : 1s); Clock::now() < end;) {
    device_.replay(graph, stream_);
    device_.synchronize(stream_);
  }
  is_warm_ = true;

  std::optional<Timing> best;
  int attempts = 0;
  for (const double gap_ms : {0, 2, 4, 8}) {
    const Timing timing = sample(graph, subject, 10, [&](int i) {
      // The first wait lets the host queue all the samples before any starts.
      hold_up(i == 0 ? 50 : gap_ms);
      device_.clear(flushed_.get(), flush_bytes_, stream_);
    });
    ++attempts;
    if (!best || timing.median_us() < best->median_us()) best = timing;
    if (!timing.clocks.was_throttled.value_or(false)) break;
  }
  best->attempts = attempts;
  rest(std::min(1e6, 60 * best->median_us()));
  return *best;
}

Timing Timer::in_rotation(const Handle& graph, const Subject& subject) {
  rest(1e5);
  Timing timing = sample(graph, subject, 11, [](int) {});
  timing.samples_us.erase(timing.samples_us.begin(), timing.samples_us.begin() + 2);
  return timing;
}

Timing Timer::sample(const Handle& graph, const Subject& subject, int count,
                     const std::function<void(int)>& before_each) {
  Timing timing;
  std::vector<std::pair<Handle, Handle>> events;
  {
    const Poller poller(5ms, [&] { timing.clocks.read(sensors_); });
    for (int i = 0; i < count; ++i) {
      subject.restore();
      if (i == count - 1) subject.poison();
      before_each(i);
      Handle start = device_.record_event(stream_);
      device_.replay(graph, stream_);
      events.emplace_back(std::move(start), device_.record_event(stream_));
    }
    device_.synchronize(stream_);
  }
  for (const auto& [start, end] : events)
    timing.samples_us.push_back(1e3 * device_.milliseconds_between(start, end) / subject.calls);
  return timing;
}

void Timer::hold_up(double milliseconds) {
  if (device_.id().kind == DeviceId::Host || milliseconds == 0) return;
  static constexpr std::array<int64_t, 1> kOne{1};
  const TensorView sink{flushed_.get(), u32, kOne, nullptr, device_.id()};
  if (spins_per_millisecond_ == 0) {
    constexpr int kTrips = 1'000'000;
    spin(kTrips, sink, stream_);
    const Handle start = device_.record_event(stream_);
    spin(kTrips, sink, stream_);
    spins_per_millisecond_ =
        kTrips / device_.milliseconds_between(start, device_.record_event(stream_));
  }
  spin(static_cast<int>(milliseconds * spins_per_millisecond_), sink, stream_);
}

void Timer::rest(double microseconds) const {
  if (device_.id().kind == DeviceId::Host) return;
  device_.synchronize(stream_);
  std::this_thread::sleep_for(std::chrono::duration<double, std::micro>(microseconds));
}

}  // namespace tilewright::bench
