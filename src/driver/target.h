// What a kernel is compiled for.
#pragma once

#include <string>

#include "target/gpu.h"

namespace tilewright {

struct Target {
  bool simulated = false;
  Gpu gpu;

  /// Reads `CompileOptions::target`, unless `TILEWRIGHT_TARGET` overrides it. Starts the driver
  /// only if the name leaves the choice to the machine.
  static Target choose(const std::string& requested);

  std::string architecture() const;  ///< `sm_90a`
  std::string str() const;           ///< `cuda:sm_90a`
};

}  // namespace tilewright
