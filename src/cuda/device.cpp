#include "cuda/device.h"

#include <array>
#include <vector>

namespace tilewright::cuda {

CudaDevice& CudaDevice::get(int index) {
  // Never destroyed, since handles may be released while the process ends.
  static const auto* const gpus = [] {
    const Driver& driver = Driver::get();
    int count = 0;
    driver.check(driver.device_count(&count), "count the GPUs");
    auto all = std::make_unique<std::vector<std::unique_ptr<CudaDevice>>>();
    for (int i = 0; i < std::min(count, kMaxCount); ++i) all->emplace_back(new CudaDevice(i));
    return all.release();
  }();
  if (static_cast<size_t>(index) < gpus->size()) return *(*gpus)[index];
  throw Error(Loc::unknown(),
              format("there is no cuda:{}: {} GPUs are visible", index, gpus->size()));
}

int CudaDevice::count() {
  static const int count = [] {
    int found = 0;
    try {
      Driver::get().device_count(&found);
    } catch (const Error&) {
      return 0;
    }
    return found;
  }();
  return count;
}

CudaDevice::CudaDevice(int index) : driver_(Driver::get()), index_(index) {
  driver_.check(driver_.device(&device_, index), "open a GPU");
}

CudaDevice::Current::Current(CudaDevice& gpu) : driver_(gpu.driver_) {
  void* context = gpu.context_;
  if (context == nullptr) {
    // Threads that race here are all given the same context.
    driver_.check(driver_.retain_primary_context(&context, gpu.device_), "create a CUDA context");
    gpu.context_ = context;
  }
  void* current = nullptr;
  driver_.current_context(&current);
  pushed_ = current != context && driver_.push_context(context) == 0;
}

CudaDevice::Current::~Current() {
  void* popped = nullptr;
  if (pushed_) driver_.pop_context(&popped);
}

Handle CudaDevice::own(void* resource, std::function<int(void*)> release) {
  return {resource, [this, release = std::move(release)](void* owned) {
            const Current current(*this);
            release(owned);
          }};
}

int CudaDevice::attribute(int id) const {
  int value = 0;
  driver_.check(driver_.device_attribute(&value, id, device_), "read a GPU's properties");
  return value;
}

std::array<uint8_t, 16> CudaDevice::uuid() const {
  std::array<uint8_t, 16> bytes{};
  driver_.check(driver_.device_uuid(bytes.data(), device_), "identify a GPU");
  return bytes;
}

DeviceProperties CudaDevice::properties() const {
  std::array<char, 256> name{};
  size_t memory = 0;
  driver_.check(driver_.device_name(name.data(), name.size() - 1, device_), "read a GPU's name");
  driver_.check(driver_.device_memory(&memory, device_), "read a GPU's size");
  return {name.data(), 10 * attribute(kDeviceCapabilityMajor) + attribute(kDeviceCapabilityMinor),
          attribute(kDeviceMultiprocessorCount), static_cast<int64_t>(memory)};
}

Handle CudaDevice::allocate(size_t bytes) {
  const Current current(*this);
  void* memory = nullptr;
  driver_.check(driver_.allocate(&memory, std::max<size_t>(bytes, 1)),
                format("allocate {} bytes", bytes));
  return own(memory, driver_.free);
}

Handle CudaDevice::allocate_scratch(size_t bytes, Stream stream) {
  const Current current(*this);
  void* memory = nullptr;
  driver_.check(driver_.allocate_async(&memory, std::max<size_t>(bytes, 1), stream),
                format("allocate {} bytes", bytes));
  return own(memory, [this, stream](void* owned) { return driver_.free_async(owned, stream); });
}

void CudaDevice::copy(void* to, const void* from, size_t bytes, Stream stream) {
  const Current current(*this);
  if (bytes > 0) driver_.check(driver_.copy(to, from, bytes, stream), "copy memory");
}

void CudaDevice::clear(void* memory, size_t bytes, Stream stream) {
  const Current current(*this);
  if (bytes > 0) driver_.check(driver_.fill(memory, 0, bytes, stream), "clear memory");
}

Handle CudaDevice::create_stream() {
  const Current current(*this);
  void* stream = nullptr;
  driver_.check(driver_.create_stream(&stream, kStreamNonBlocking), "create a stream");
  return own(stream, driver_.destroy_stream);
}

void CudaDevice::synchronize(Stream stream) {
  const Current current(*this);
  driver_.check(driver_.synchronize_stream(stream), "finish a stream's work");
}

Handle CudaDevice::record_event(Stream stream) {
  const Current current(*this);
  void* event = nullptr;
  driver_.check(driver_.create_event(&event, 0), "create an event");
  Handle handle = own(event, driver_.destroy_event);
  driver_.check(driver_.record_event(event, stream), "record an event");
  return handle;
}

double CudaDevice::milliseconds_between(const Handle& start, const Handle& end) {
  const Current current(*this);
  for (void* event : {start.get(), end.get()}) {
    driver_.check(driver_.synchronize_event(event), "wait for an event");
  }
  float elapsed = 0;
  driver_.check(driver_.elapsed_time(&elapsed, start.get(), end.get()), "time two events");
  return elapsed;
}

Handle CudaDevice::capture(Stream stream, const std::function<void()>& work) {
  const Current current(*this);
  driver_.check(driver_.begin_capture(stream, kCaptureThreadLocal), "start capturing a graph");
  void* graph = nullptr;
  try {
    work();
  } catch (...) {
    if (driver_.end_capture(stream, &graph) == 0) driver_.destroy_graph(graph);
    throw;
  }
  driver_.check(driver_.end_capture(stream, &graph), "capture a graph");
  const Handle description = own(graph, driver_.destroy_graph);
  void* instance = nullptr;
  driver_.check(driver_.instantiate_graph(&instance, graph, 0), "instantiate a graph");
  return own(instance, driver_.destroy_graph_instance);
}

void CudaDevice::replay(const Handle& graph, Stream stream) {
  const Current current(*this);
  driver_.check(driver_.launch_graph(graph.get(), stream), "replay a graph");
}

}  // namespace tilewright::cuda
