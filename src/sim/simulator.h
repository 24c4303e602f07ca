// The simulator: it runs, on the host, exactly the lowered program that the CUDA printer prints.
//
// Each kernel is translated to instructions that act on the 32 lanes of a warp at once. Warps take
// turns, several blocks at a time, in an order that is the same on every run. Asynchronous
// operations finish as late as the program allows, and what they will overwrite is undefined from
// the moment they are issued. Races are found by vector clocks, so they show under any schedule. A
// fault is a `CheckError` at the user's line.
#pragma once

#include "runtime/plan.h"
#include "sim/survey.h"

namespace tilewright::sim {

struct Settings {
  int sm = 90;  ///< The compute capability, times ten, whose tensor cores to imitate.
  /// Without checks, only assertions and the faults that a kernel cannot survive are reported.
  bool checks = true;
  Survey* survey = nullptr;  ///< Launches fill it in, and compute nothing of use.
};

std::unique_ptr<Module> make_module(const Program& lowered, const Symbols& symbols,
                                    const Settings& settings);

}  // namespace tilewright::sim
