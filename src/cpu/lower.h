// From a tile program to what one thread of a CPU does for each block.
#pragma once

#include <functional>

#include "ir/program.h"
#include "target/cpu.h"

namespace tilewright::cpu {

struct LowerOptions {
  Cpu cpu;
  /// For each of `cpu_guards(program)`, whether it fails. Empty if none does.
  std::vector<bool> failed_guards;
  /// Called with the kernel after each pass.
  std::function<void(std::string_view pass, const Launch& kernel)> observe;
};

/// The first place, if there is one, at which the program needs threads or blocks that really run
/// side by side. Such a program cannot be lowered for a CPU.
std::optional<Remark> find_obstacle(const Program& program);

/// The result has the same signature. Its kernels are vector code as `cpu/vectors.h` describes it,
/// with the coroutines of `cpu/tasks.h`. `Launch::shared` places every array that is not on the
/// stack.
Program lower(const Program& program, const LowerOptions& options);

}  // namespace tilewright::cpu
