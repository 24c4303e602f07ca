// Layouts that a program states, and that lowering must keep to where the program could tell.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// Turns each reduction across threads into one over a fragment that has a row for each thread.
/// Roles must have been found.
Block gather_reducers(const Block& body, const Context& context);

/// Pins the layouts of annotated fragments, and gives loops theirs: the one that the program
/// states, or else, if iterations accumulate in an annotated fragment, the one that puts each on
/// the thread that holds its element. A layout that cannot be kept to is a remark, or an error if
/// results could depend on it. It comes after `house_fragments`.
Block adopt_layouts(const Launch& kernel, const Context& context, FragmentLayouts& pinned);

}  // namespace tilewright
