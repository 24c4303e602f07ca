#include "passes/context.h"

namespace tilewright {

Facts facts_of_arguments(const Program& program, const std::vector<Guard>& wishes,
                         const std::vector<bool>& failed) {
  Facts facts;
  for (const Parameter& parameter : program.parameters) {
    if (!parameter.read && !parameter.written) continue;
    for (const Expr& extent : parameter.tensor->shape) facts.assume(extent >= 0);
  }
  for (size_t i = 0; i < wishes.size(); ++i) {
    if (i >= failed.size() || !failed[i]) facts.assume(wishes[i].condition);
  }
  for (const Requirement& requirement : program.requirements) facts.assume(requirement.condition);
  return facts;
}

Place entry_of(const Launch& kernel, const Facts& of_arguments) {
  Place place{of_arguments, kernel.thread, {0, kernel.threads}};
  place.facts.add_range(kernel.thread, kernel.threads);
  place.facts.add_range(kernel.warp, (kernel.threads + kWarpSize - 1) / kWarpSize);
  if (kernel.resident.defined()) place.facts.assume(kernel.resident > 0);
  for (size_t i = 0; i < kernel.grid.size(); ++i)
    place.facts.add_range(kernel.block[i], kernel.grid[i]);
  return place;
}

}  // namespace tilewright
