// What the worker is asked. All that touches a device is on its side.
#pragma once

#include "bench/plan.h"
#include "bench/worker.h"

namespace tilewright::bench {

/// It answers `"describe"` with the machine, `"inspect"` with its health, and the position of a
/// case in the plan with that case's outcome. Only the last makes a context.
Worker::Service start_service(const Plan& plan, const Settings& settings);

}  // namespace tilewright::bench
