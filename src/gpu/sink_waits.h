// Letting wgmma run behind the statements that follow it.
#pragma once

#include "ir/walk.h"

namespace tilewright {

/// Makes each wgmma gemm asynchronous, and puts its wait before the first statement that needs its
/// result or disturbs its operands. The release of a ring's slot moves down with the wait.
Block sink_waits(const Block& body);

}  // namespace tilewright
