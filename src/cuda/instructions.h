// Intrinsics in CUDA C++.
#pragma once

#include "cuda/values.h"

namespace tilewright {

/// An expression if the intrinsic has a result, else a statement without its semicolon. `maps` are
/// the names of the kernel's tensor maps.
std::string print_call(const Call& call, Values& values, Prelude& prelude,
                       const std::vector<std::string>& maps);

}  // namespace tilewright
