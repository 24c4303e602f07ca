// Compiled C, loaded and ready to run.
#pragma once

#include "cpu/printer.h"
#include "runtime/plan.h"

namespace tilewright::cpu {

/// The library is loaded by the first launch, so one for another processor can still be built.
std::unique_ptr<Module> make_module(const Plan& plan, std::string library, Cpu cpu,
                                    std::vector<Failure> failures, const Loc& loc);

}  // namespace tilewright::cpu
