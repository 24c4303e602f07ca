#include "cuda/device.h"
#include "runtime/host.h"

namespace tilewright {

Device& Device::get(DeviceId id) {
  if (id.kind == DeviceId::Cuda) return cuda::CudaDevice::get(id.index);
  return Host::get();
}

int Device::cuda_count() { return cuda::CudaDevice::count(); }

}  // namespace tilewright
