// Everything on which a run's figures depend. A run is resumed only under the same.
#pragma once

#include "bench/plan.h"

namespace tilewright::bench {

/// `machine` is as `describe_machine` gives it.
Json fingerprint_of(const Plan& plan, const Settings& settings, const Json& machine);

/// A line for each field that is not the same.
std::vector<std::string> differences(const Json& recorded, const Json& now);

}  // namespace tilewright::bench
