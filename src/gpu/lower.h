// From a tile program to what each thread of a GPU does.
#pragma once

#include <functional>

#include "passes/context.h"

namespace tilewright {

struct LowerOptions {
  Gpu gpu;
  /// For each of `guards(program)`, whether it fails. Empty if none does.
  std::vector<bool> failed_guards;
  /// Write exp, log and their kin in plain arithmetic, which gives the same bits on every target.
  bool portable_math = false;
  /// Add the statements of `passes/audit.h`, for the simulator.
  bool audits = false;
  bool verify = false;  ///< Check the IR after every pass.
  /// Called with the kernel after each pass.
  std::function<void(std::string_view pass, const Launch& kernel)> observe;
  /// Called once the layouts are settled, and again if lowering has to start over.
  std::function<void(const Launch& kernel, const FragmentLayouts& layouts)> observe_layouts;
};

/// The result has the same signature, and holds no collective operation and no fragment. Every
/// access in it has an offset and is guarded as it needs to be; every barrier is explicit.
Program lower_for_gpu(const Program& program, const LowerOptions& options);

/// Which threads of an H100 would hold the elements of each fragment of one of the kernels.
FragmentLayouts layouts_on_gpu(const Program& program, const Launch& kernel);

}  // namespace tilewright
