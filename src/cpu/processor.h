// The processor that this runs on.
#pragma once

#include "target/cpu.h"

namespace tilewright::cpu {

/// The last variant that the processor and the operating system both support.
Cpu host_cpu();
/// The one of those that runs fastest.
Cpu quickest_cpu();

}  // namespace tilewright::cpu
