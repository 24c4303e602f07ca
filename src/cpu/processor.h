// The processor that this runs on.
#pragma once

#include "target/cpu.h"

namespace tilewright::cpu {

/// The best variant that the processor and the operating system both support.
Cpu host_cpu();

}  // namespace tilewright::cpu
