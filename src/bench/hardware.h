// What a run is measured on.
#pragma once

#include "bench/json.h"
#include "bench/settings.h"
#include "driver/target.h"

namespace tilewright::bench {

/// Its `hardware`, its `software` and, where they are known, its nominal `limits`. Creates no
/// context. Throws an `Error` if the target cannot run here.
Json describe_machine(const Target& target, const Settings& settings);

/// Of the last level.
size_t cache_bytes(DeviceId device);
double free_bytes(DeviceId device);

}  // namespace tilewright::bench
