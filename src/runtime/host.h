// The host as a device. Its streams do their work at once, unless a graph is being captured.
#pragma once

#include "tilewright/launch.h"

namespace tilewright {

/// A caller that can end a long simulation, as an interpreter must at Ctrl-C.
class Interruptible : public Caller {
 public:
  /// Called now and then from within `run_blocking`. What it throws, the launch throws.
  virtual void poll() = 0;
};

class Host final : public Device {
 public:
  static Host& get();

  /// Runs `work` now, or adds it to the graph that `stream` is capturing.
  static void enqueue(Stream stream, std::function<void()> work);

  DeviceId id() const override { return {}; }
  DeviceProperties properties() const override;
  Handle allocate(size_t bytes) override;
  Handle allocate_scratch(size_t bytes, Stream stream) override;
  void copy(void* to, const void* from, size_t bytes, Stream stream) override;
  void clear(void* memory, size_t bytes, Stream stream) override;
  Handle create_stream() override;
  void synchronize(Stream /*stream*/) override {}
  Handle record_event(Stream stream) override;
  double milliseconds_between(const Handle& start, const Handle& end) override;
  Handle capture(Stream stream, const std::function<void()>& work) override;
  void replay(const Handle& graph, Stream stream) override;
};

}  // namespace tilewright
