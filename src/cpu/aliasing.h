// Which buffers may be the same memory.
#pragma once

#include "expr/buffer.h"

namespace tilewright::cpu {

struct Aliasing {
  /// Whether a tensor that the call writes overlaps another of its arguments.
  bool arguments_overlap = false;

  /// Of buffers with different storages.
  bool may_overlap(const Buffer& a, const Buffer& b) const {
    return a->scope == Scope::Global && b->scope == Scope::Global && storage(a) != storage(b) &&
           (arguments_overlap || a->is_addressed || b->is_addressed);
  }
};

}  // namespace tilewright::cpu
