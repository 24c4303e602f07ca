#include "cuda/gpu.h"
#include "runtime/host.h"

namespace tilewright {

Device& Device::get(DeviceId id) {
  if (id.kind == DeviceId::Cuda) return cuda::Gpu::get(id.index);
  return Host::get();
}

int Device::cuda_count() { return cuda::Gpu::count(); }

}  // namespace tilewright
