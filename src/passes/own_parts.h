// Proofs that a thread keeps to its own part of a buffer, so that it meets no other there.
#pragma once

#include "ir/walk.h"

namespace tilewright {

/// Along `axis` (or in the offset, if that is the rank), the thread is `index / unit % threads`.
/// Two accesses with an equal one touch an element only from the same thread.
struct OwnPart {
  Buffer view;
  size_t axis;
  int64_t unit;
  ThreadRange threads;

  friend bool operator==(const OwnPart&, const OwnPart&) = default;
};

/// Of an access to `width` elements from `element` on.
std::vector<OwnPart> own_parts(const Expr& element, int64_t width, const Place& place);

}  // namespace tilewright
