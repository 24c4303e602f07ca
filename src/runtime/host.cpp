#include "runtime/host.h"

#include <unistd.h>

#include <chrono>
#include <cstring>
#include <new>
#include <thread>
#include <vector>

#include "support/check.h"

namespace tilewright {
namespace {

using Clock = std::chrono::steady_clock;
using Graph = std::vector<std::function<void()>>;

struct HostStream {
  std::weak_ptr<Graph> capturing;
};

constexpr std::align_val_t kAlignment{256};

}  // namespace

std::string DeviceId::str() const { return kind == Host ? "cpu" : format("cuda:{}", index); }

Host& Host::get() {
  static Host host;
  return host;
}

void Host::enqueue(Stream stream, std::function<void()> work) {
  const auto graph =
      stream == nullptr ? nullptr : static_cast<HostStream*>(stream)->capturing.lock();
  if (!graph) return work();
  graph->push_back(std::move(work));
}

DeviceProperties Host::properties() const {
  return {.name = "host",
          .processors = static_cast<int>(std::max(1U, std::thread::hardware_concurrency())),
          .memory_bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE)};
}

Handle Host::allocate(size_t bytes) {
  void* memory = bytes < SIZE_MAX / 2 ? operator new(bytes, kAlignment, std::nothrow) : nullptr;
  if (memory == nullptr) throw Error(Loc::unknown(), format("cannot allocate {} bytes", bytes));
  return {memory, [](void* owned) { operator delete(owned, kAlignment); }};
}

Handle Host::allocate_scratch(size_t bytes, Stream stream) {
  Handle memory = allocate(bytes);
  enqueue(stream, [memory] {});  // A graph keeps it for as long as it can be replayed.
  return memory;
}

void Host::copy(void* to, const void* from, size_t bytes, Stream stream) {
  if (bytes > 0) enqueue(stream, [=] { std::memmove(to, from, bytes); });
}

void Host::clear(void* memory, size_t bytes, Stream stream) {
  if (bytes > 0) enqueue(stream, [=] { std::memset(memory, 0, bytes); });
}

Handle Host::create_stream() { return std::make_shared<HostStream>(); }

Handle Host::record_event(Stream stream) {
  const auto time = std::make_shared<Clock::time_point>();
  enqueue(stream, [time] { *time = Clock::now(); });
  return time;
}

double Host::milliseconds_between(const Handle& start, const Handle& end) {
  const auto time = [](const Handle& event) {
    return *static_cast<Clock::time_point*>(event.get());
  };
  return std::chrono::duration<double, std::milli>(time(end) - time(start)).count();
}

Handle Host::capture(Stream stream, const std::function<void()>& work) {
  if (stream == nullptr) throw Error(Loc::unknown(), "the default stream cannot capture a graph");
  // The capture ends when this does, also if `work` throws.
  const auto growing = std::make_shared<Graph>();
  static_cast<HostStream*>(stream)->capturing = growing;
  work();
  return std::make_shared<Graph>(std::move(*growing));
}

void Host::replay(const Handle& graph, Stream stream) {
  for (const auto& work : *static_cast<const Graph*>(graph.get())) enqueue(stream, work);
}

}  // namespace tilewright
