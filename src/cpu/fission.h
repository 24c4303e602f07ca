// From a block of threads to one thread that does the work of all.
#pragma once

#include "passes/context.h"

namespace tilewright::cpu {

/// Gives the layouts that the kernel's fragments would have on a GPU. Few programs can tell, so
/// they are worked out only when asked for.
using LayoutSource = FunctionRef<const FragmentLayouts&()>;

/// What all threads would do alike is done once, and a parallel loop becomes a plain nest. The rest
/// goes into loops over the threads, which are cut wherever one thread may need what another has
/// done. So the threads seem to run each statement together. A branch or a loop that they take
/// differently, and that has a cut inside, keeps a flag for each of them.
///
/// Gemms, reductions, the warps' instructions and barriers must have been expanded. No role is left
/// but those of `form_tasks`.
Block split_threads(const Block& body, const Context& context, LayoutSource layouts);

/// The body of `loop` as one of the threads at `place` would run it on a GPU.
Block share_of_thread(const Parallel& loop, const Place& place, LayoutSource layouts,
                      const Loc& loc);

/// Each loop over threads has the variable `counter`, and first binds `thread`. This keeps in
/// arrays the variables and local buffers that one of them takes over from another.
Block spill_across_cuts(const Block& body, const Expr& counter, const Expr& thread, int threads);

}  // namespace tilewright::cpu
