// Who runs what, and whose registers hold each fragment.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Turns each branch on a range of threads into roles, if it holds collective operations or shared
/// accesses. The body must be simplified.
Block find_roles(const Block& body, const Context& context);

/// Refuses a collective operation that only some of its threads may reach, because the others have
/// left the kernel or the loop.
void check_departures(const Block& body, const Context& context);

/// Leaves every fragment with one range of threads, and with nothing but collective operations of
/// constant extent on it, unless it gets a replicated layout in `pinned`. One that cannot be so is
/// moved to shared memory.
Block house_fragments(const Launch& kernel, const Context& context, FragmentLayouts& pinned);

}  // namespace tilewright
