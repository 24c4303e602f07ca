// A lowered program as CUDA C++.
#pragma once

#include "ir/program.h"
#include "target/gpu.h"

namespace tilewright {

/// One `extern "C"` function for each kernel, under the kernel's name. It includes no header.
std::string print_cuda(const Program& lowered, Gpu gpu);

}  // namespace tilewright
