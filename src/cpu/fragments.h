// Fragments on a CPU. Most are simply arrays of the block.
#pragma once

#include "passes/context.h"

namespace tilewright::cpu {

/// The fragments of which a GPU would give every thread a copy, since threads index them on their
/// own. The copies may come to differ, so these become local buffers.
struct Replicated {
  Block body;
  std::set<Buffer> locals;
};
Replicated replicate_fragments(const Launch& kernel, const Context& context);

/// Every thread runs the whole of a parallel loop that stores to one of `locals`, and only the
/// first does what others could see.
Block repeat_in_each_thread(const Block& body, const std::set<Buffer>& locals,
                            const Context& context);

}  // namespace tilewright::cpu
