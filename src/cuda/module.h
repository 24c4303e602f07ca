// A cubin's kernels, loaded on each GPU when they first run there.
#pragma once

#include "runtime/plan.h"

namespace tilewright::cuda {

/// `cubin_for` gives the code for a GPU of the given compute capability, or throws.
std::unique_ptr<Module> make_module(const Plan& plan, std::function<std::string(int)> cubin_for);

}  // namespace tilewright::cuda
