// A GPU, through its primary context: the one that torch and the CUDA runtime use.
#pragma once

#include <array>
#include <atomic>

#include "cuda/driver.h"
#include "tilewright/device.h"

namespace tilewright::cuda {

class CudaDevice final : public Device {
 public:
  static constexpr int kMaxCount = 64;

  /// Throws an `Error` that gives the reason if there is no such GPU.
  static CudaDevice& get(int index);
  static int count();

  /// Makes the GPU's context current on this thread, and puts back what was there.
  class Current {
   public:
    explicit Current(CudaDevice& gpu);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    const Driver& driver_;
    bool pushed_;
  };

  /// By one of the `kDevice` constants.
  int attribute(int id) const;
  std::array<uint8_t, 16> uuid() const;

  DeviceId id() const override { return {DeviceId::Cuda, index_}; }
  DeviceProperties properties() const override;
  Handle allocate(size_t bytes) override;
  Handle allocate_scratch(size_t bytes, Stream stream) override;
  void copy(void* to, const void* from, size_t bytes, Stream stream) override;
  void clear(void* memory, size_t bytes, Stream stream) override;
  Handle create_stream() override;
  void synchronize(Stream stream) override;
  Handle record_event(Stream stream) override;
  double milliseconds_between(const Handle& start, const Handle& end) override;
  Handle capture(Stream stream, const std::function<void()>& work) override;
  void replay(const Handle& graph, Stream stream) override;

 private:
  explicit CudaDevice(int index);
  Handle own(void* resource, std::function<int(void*)> release);

  const Driver& driver_;
  int index_;
  int device_ = 0;
  std::atomic<void*> context_ = nullptr;  ///< Retained on first use, for good.
};

}  // namespace tilewright::cuda
