// The rules about registers: which of them a wgmma owns (PTX, "wgmma.fence"), and how many each
// warp has (PTX, "setmaxnreg").
#pragma once

#include "sim/memory.h"

namespace tilewright::sim {

/// An ordinary instruction reads or writes the access's registers, from bit `position`.
void touch_registers(Warp& warp, const Access& access, int64_t position, bool writes);
/// A wgmma takes them until it is awaited: as its accumulator of `columns`, or with 0 as its A.
void lend_registers(Warp& warp, const Access& access, const Register* first, int columns);

/// If there are too few to grow it sets `Warp::wait`, and is run again later.
void set_register_budget(Warp& warp, int budget, bool grows);

}  // namespace tilewright::sim
