// How an export sees what the operators do.
#pragma once

#include "driver/export/trace.h"
#include "ops/library.h"

namespace tilewright::ops {

/// While one lives, its thread's operators plan for its machine, and their launches, clears and
/// copies go to its trace. Unlike in a `Rehearsal`, they are exactly those of a real call.
class Recording {
 public:
  /// Without `processors`, as many as this machine has for the target, or else an H100.
  Recording(const Target& target, std::optional<int> processors, exporting::Trace& trace);
  Recording(const Recording&) = delete;
  ~Recording();

  /// Null if there is none.
  static const Recording* current();

  const Machine& machine;
  exporting::Trace& trace;
};

}  // namespace tilewright::ops
