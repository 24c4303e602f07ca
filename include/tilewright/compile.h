// Compiling a kernel, and running it.
#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "tilewright/error.h"
#include "tilewright/launch.h"

namespace tilewright {

struct Program;

struct CompileOptions {
  /// `cuda`, `cpu` or `sim`, with an optional architecture: `cuda:sm_90a`, `cpu:avx2`, `sim:sm_80`.
  /// Plain `cuda` suits the first GPU, or an H100 if there is none; plain `cpu` suits this machine.
  /// Empty means `cuda` if there is a GPU, else `cpu`. `TILEWRIGHT_TARGET` overrides it.
  std::string target;
  /// Where to look for NVRTC before the toolkit's and the system's usual places.
  std::vector<std::string> library_folders;
};

/// What a compile produced, and what it cost.
struct CompileReport {
  std::string target;  ///< In full: `cuda:sm_90a`.
  std::string source;  ///< C for `cpu`; else CUDA C++, also on the simulator.
  std::string binary;  ///< The cubin or the shared library; empty on the simulator.
  std::vector<Remark> remarks;
  int registers = 0;       ///< For each thread, in the launch that uses most; only on `cuda`.
  int shared_bytes = 0;    ///< For each block, likewise.
  bool cached = false;     ///< Whether the binary came from the disk cache.
  double lowering_ms = 0;  ///< Our own passes and the printer.
  double backend_ms =
      0;  ///< NVRTC, the C compiler or the disk cache; or the simulator's translation.
};

/// What became of each line of a kernel, and of its registers and shared memory.
struct Explanation {
  std::string text;
  std::string html;  ///< A page that needs no other file.
};

/// A kernel that is ready to run. Copies share their code, and any thread may launch them.
///
/// The code assumes what is usual, such as aligned tensors. A call that breaks an assumption
/// compiles a variant without it, which then serves all such calls.
class CompiledKernel {
 public:
  /// Puts the kernel's launches on a stream. There is one argument for each parameter; a mismatch
  /// is an `ArgumentError`. A call that compiles nothing neither waits for the GPU nor allocates
  /// on the heap. On the host it finishes before it returns, or throws a `CheckError`.
  void launch(std::span<const Argument> arguments, const LaunchOptions& options = {}) const;
  void launch(std::initializer_list<Argument> arguments, const LaunchOptions& options = {}) const {
    launch(std::span(arguments.begin(), arguments.size()), options);
  }

  /// Does now what a first launch with such arguments would have to: it compiles their variant,
  /// and loads that if their device exists. It touches none of their memory.
  void prepare(std::span<const Argument> arguments) const;

  /// Needs no GPU. Memory traffic is counted by the simulator, on copies of the arguments; if there
  /// are none, on tensors of zeros.
  Explanation explain(std::span<const Argument> arguments = {}) const;

  /// Writes a header and code that run the kernel on its target with no Tilewright, and gives their
  /// paths. Files and C names start with `name`, by default the kernel's. Only files of an earlier
  /// export are replaced.
  std::vector<std::string> export_to(const std::string& folder, const std::string& name = "") const;

  /// Where its tensors must be.
  DeviceId::Kind device_kind() const;
  /// Of the usual variant.
  const CompileReport& report() const;

 private:
  class Variants;
  explicit CompiledKernel(std::shared_ptr<Variants> variants) : variants_(std::move(variants)) {}
  friend CompiledKernel compile(const Program& program, const CompileOptions& options);
  friend struct Origin;

  std::shared_ptr<Variants> variants_;
};

/// Needs no GPU. Several threads may compile at once. Throws `CompileError`.
///
/// Binaries are kept in the folder `TILEWRIGHT_CACHE` (by default `~/.cache/tilewright`). If
/// `TILEWRIGHT_DUMP` names a folder, the IR, the source and the register report are written there.
CompiledKernel compile(const Program& program, const CompileOptions& options = {});

/// While this is on, whatever would compile a kernel, in any thread, throws a `CompileError`.
void forbid_compiling(bool forbidden = true);

}  // namespace tilewright
