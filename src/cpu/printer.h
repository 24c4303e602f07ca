// Lowered kernels as C. The printer makes no decisions.
#pragma once

#include <tuple>

#include "ir/program.h"
#include "target/cpu.h"

namespace tilewright::cpu {

/// Why a block may stop.
struct Failure {
  bool is_deadlock = false;  ///< Or else an assertion.
  std::string file;
  int line = 0;
  std::string message;

  auto fields() { return std::tie(is_deadlock, file, line, message); }
};

/// Runs the block at `x`, `y` and `z`. The arguments are those of a `Dispatch`, and `memory` has
/// the kernel's `shared_bytes`, aligned to 64. It gives 0, or one more than a failure's number.
using BlockFunction = int(void* const* tensors, const int64_t* scalars, void* memory, int x, int y,
                          int z);

/// As a string of C.
std::string literal(std::string_view text);

/// The symbol of the `BlockFunction` of a program's kernel.
std::string entry_name(size_t kernel);

class Prelude;

/// The `BlockFunction` of one kernel, named `entry`. It needs the prelude's text before it.
std::string print_kernel(const Launch& kernel, const std::string& entry, Prelude& prelude,
                         std::vector<Failure>& failures);

/// It needs the vector extensions of gcc or clang, and no header.
std::string print_c(const Program& lowered, Cpu cpu, std::vector<Failure>& failures);

}  // namespace tilewright::cpu
