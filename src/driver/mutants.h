// Testing the simulator's checks, and the need for what lowering emits, against each other.
#pragma once

#include "driver/rehearsal.h"

namespace tilewright {

/// A lowered program that lacks one barrier, wait or fence.
struct Mutant {
  Loc loc;
  std::string removed;
  std::string finding;  ///< Its kind. Empty if the simulator found nothing.
};

/// Runs the whole program, which must pass, and then each of its mutants.
std::vector<Mutant> try_mutants(const Program& program, Gpu gpu,
                                std::span<const Argument> arguments);

}  // namespace tilewright
