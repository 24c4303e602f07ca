// The threads that run blocks.
#pragma once

#include <cstdint>

#include "support/function_ref.h"

namespace tilewright::cpu {

/// `TILEWRIGHT_THREADS`, or else how many cores the calling thread may run on.
int thread_count();

/// Calls `work(begin, end)` for ranges that together cover 0 to `count`, until one returns false,
/// and waits for them. `work` must not throw.
///
/// The caller takes part, and helpers take ranges only as they come to them. So a helper that gets
/// no core holds nothing up. Any number of threads may call this at once, also after a `fork`.
void share_out(int64_t count, int threads, FunctionRef<bool(int64_t, int64_t)> work);

}  // namespace tilewright::cpu
