// What a kernel is compiled for.
#pragma once

#include <string>

#include "target/cpu.h"
#include "target/gpu.h"
#include "tilewright/device.h"

namespace tilewright {

struct Target {
  enum Kind : uint8_t { Cuda, Simulator, Host };

  Kind kind = Cuda;
  Gpu gpu;  ///< Real or simulated.
  Cpu cpu;

  /// Reads `CompileOptions::target`, unless `TILEWRIGHT_TARGET` overrides it. Starts the driver
  /// only if the name leaves the choice to the machine.
  static Target choose(const std::string& requested);

  DeviceId::Kind device_kind() const { return kind == Cuda ? DeviceId::Cuda : DeviceId::Host; }

  std::string architecture() const;  ///< `sm_90a` or `avx2`
  std::string str() const;           ///< `cuda:sm_90a`
};

}  // namespace tilewright
