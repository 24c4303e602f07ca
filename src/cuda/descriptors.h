// Shortens the way from the top of a loop to its first wgmma.
#pragma once

#include "ir/program.h"

namespace tilewright {

/// Puts a variable in the place of each descriptor's terms that never change for a warp, and
/// returns their values. Left in place, ptxas computes them anew in every trip of a loop, in a
/// chain of slow uniform instructions during which the tensor cores wait.
std::vector<Binding> hoist_descriptors(Launch& kernel);

}  // namespace tilewright
