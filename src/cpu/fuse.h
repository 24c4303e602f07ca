// Keeping values in registers from one tile operation to the next.
#pragma once

#include "cpu/aliasing.h"
#include "ir/walk.h"

namespace tilewright::cpu {

/// Joins unordered loops of one extent, if one passes a tile to the other element by element.
Block fuse_loops(const Block& body, Aliasing aliasing);

/// Gives the value of a store to the later loads of that element, which may leave the store dead.
/// While the code `has_threads`, which may overwrite each other's stores, only local buffers count.
Block forward_stores(const Block& body, bool has_threads);

}  // namespace tilewright::cpu
