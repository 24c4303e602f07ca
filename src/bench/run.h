// A run of a plan: what `tilewright bench` does.
#pragma once

#include "bench/plan.h"

namespace tilewright::bench {

/// Measures the cases that the folder's journal does not have as `ok`, and writes the results.
/// Gives the command's exit status: 0, or 1 if a case ended in an error, or 128 and the signal that
/// stopped it. Throws an `Error` if the run cannot start or go on.
int run(const Plan& plan, const Settings& settings, const std::string& folder);

}  // namespace tilewright::bench
