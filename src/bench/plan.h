// The cases of a run, in the order that they run. Making it needs no device.
#pragma once

#include "bench/cases.h"
#include "bench/settings.h"

namespace tilewright::bench {

struct Plan {
  std::vector<Case> cases;  ///< By the memory that they need.
  size_t entries = 0;       ///< In the lists, before any was merged or left out.
  std::string sweep;        ///< A digest of the cases of all shards.
  int shard = 0, shards = 1;
};

Plan make_plan(const Selection& selection);

/// Of the tensors and workspaces, with all the copies that the protocol takes.
double memory_need(const Case& c, const Settings& settings);
/// Nothing if it fits.
std::optional<Refusal> refusal_for_memory(const Case& c, const Settings& settings, double limit,
                                          std::string_view limited_by);
/// What keeps it from running on any device.
std::optional<Refusal> refusal_in_plan(const Case& c, const Settings& settings);

/// Counts, reasons and memory.
std::string describe(const Plan& plan, const Settings& settings);
/// A line for each of the first invalid cases, and ignored keys.
std::string complaints(const Plan& plan);

std::string in_bytes(double bytes);  ///< `1.5 GiB`

}  // namespace tilewright::bench
