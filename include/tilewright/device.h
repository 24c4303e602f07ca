// Memory, streams, events and graphs, so that running a kernel needs no other library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace tilewright {

/// Where memory lives and kernels run. The simulator runs on the host.
struct DeviceId {
  enum Kind : uint8_t { Host, Cuda };

  Kind kind = Host;
  int index = 0;

  std::string str() const;  ///< `cpu` or `cuda:0`
  friend bool operator==(DeviceId, DeviceId) = default;
};

struct DeviceProperties {
  std::string name;
  int compute_capability = 0;  ///< 90 for an H100; 0 for the host.
  int processors = 0;          ///< SMs, or cores.
  int64_t memory_bytes = 0;
};

/// A queue of work that runs in order. On a GPU it is a `CUstream`; null is the default stream.
using Stream = void*;

/// Memory, a stream, an event or a graph. It is released when the last copy is destroyed.
using Handle = std::shared_ptr<void>;

/// Any thread may use a device. Work given a stream may still be running when the call returns.
class Device {
 public:
  /// Throws an `Error` that gives the reason if there is no such device.
  static Device& get(DeviceId id);
  /// Zero if there is no driver. Creates no context.
  static int cuda_count();

  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual DeviceId id() const = 0;
  virtual DeviceProperties properties() const = 0;

  /// Uninitialised, and aligned to 256 bytes.
  virtual Handle allocate(size_t bytes) = 0;
  /// Memory for the work that joins `stream` while the handle lives, which may finish later.
  virtual Handle allocate_scratch(size_t bytes, Stream stream) = 0;
  /// Either side may be on the host.
  virtual void copy(void* to, const void* from, size_t bytes, Stream stream) = 0;
  virtual void clear(void* memory, size_t bytes, Stream stream) = 0;

  /// The handle's pointer is the `Stream`.
  virtual Handle create_stream() = 0;
  virtual void synchronize(Stream stream) = 0;

  /// An event that happens when the stream has done what it now holds.
  virtual Handle record_event(Stream stream) = 0;
  /// Waits for both events.
  virtual double milliseconds_between(const Handle& start, const Handle& end) = 0;

  /// A graph of what `work` puts on `stream`, none of which runs now. The stream may not be null.
  virtual Handle capture(Stream stream, const std::function<void()>& work) = 0;
  virtual void replay(const Handle& graph, Stream stream) = 0;
};

}  // namespace tilewright
