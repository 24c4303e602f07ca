// The kernels that the operators have compiled, and what they were compiled for.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "driver/target.h"
#include "ops/strided.h"
#include "tilewright/compile.h"
#include "tilewright/language.h"

namespace tilewright::ops {

/// What runs the kernels of one device's tensors. The simulator stands for an H100.
struct Machine {
  Target target;
  int processors;

  /// Lives as long as the process.
  static const Machine& of(DeviceId device);
};

/// Where to look for NVRTC first, as in `CompileOptions`.
void set_library_folders(std::vector<std::string> folders);

/// A kernel that is compiled when it is first asked for, by whichever thread that is.
class LazyKernel {
 public:
  LazyKernel(const Machine& machine, std::function<Kernel()> build)
      : machine_(machine), build_(std::move(build)) {}

  const Machine& machine() const { return machine_; }
  const CompiledKernel& get(Caller* caller);

 private:
  const Machine& machine_;
  std::function<Kernel()> build_;
  std::mutex mutex_;
  std::atomic<bool> is_ready_ = false;
  std::optional<CompiledKernel> code_;
};

/// A *recipe* is a value with `Kernel build() const`, and equal recipes build the same kernel.
template <class Recipe>
LazyKernel& kernel_for(const Recipe& recipe, const Machine& machine) {
  struct Entry {
    Recipe recipe;
    LazyKernel kernel;

    Entry(const Recipe& given, const Machine& machine)
        : recipe(given), kernel(machine, [this] { return recipe.build(); }) {}
  };
  static std::mutex mutex;
  static std::deque<Entry> entries;
  const std::lock_guard lock(mutex);
  for (Entry& entry : entries) {
    if (&entry.kernel.machine() == &machine && entry.recipe == recipe) return entry.kernel;
  }
  return entries.emplace_back(recipe, machine).kernel;
}

using Operand = std::variant<Strided, int64_t, double>;
/// It points into `operand`.
Argument to_argument(const Operand& operand);

/// While one lives, the launches of its thread are noted instead of made.
class Rehearsal {
 public:
  Rehearsal();
  Rehearsal(const Rehearsal&) = delete;
  ~Rehearsal();

  /// Null if there is none.
  static Rehearsal* current();

  void note(LazyKernel& kernel, std::span<const Operand> operands);
  /// Prepares all that was noted, on all cores.
  std::vector<Remark> compile() const;

 private:
  struct Launch {
    LazyKernel* kernel;
    std::vector<Operand> operands;
  };

  Rehearsal* outer_;
  std::vector<Launch> firsts_;   ///< One of each kernel.
  std::vector<Launch> repeats_;  ///< These seldom need another variant.
};

}  // namespace tilewright::ops
