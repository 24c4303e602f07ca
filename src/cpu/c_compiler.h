// C to a shared library, through the system's compiler and the disk cache.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/cache.h"
#include "target/cpu.h"

namespace tilewright::cpu {

/// The path of the program that `TILEWRIGHT_CC` names, or else of the first of `cc`, `gcc` and
/// `clang` that there is. For another family of processors it is Debian's cross compiler, and
/// for WebAssembly it is clang.
/// Throws a `CompileError` if `TILEWRIGHT_CC` names no program.
std::optional<std::string> find_c_compiler(Cpu cpu);

/// The extensions that an x86 variant needs, as gcc and clang name them.
std::vector<std::string> x86_extensions(Cpu cpu);

/// For `wasm`, a module that exports its memory, `__heap_base` and the functions that are not
/// static.
struct SharedLibrary {
  std::string binary;
  bool cached = false;
};

/// No multiply and add are fused unless the source says so. Throws a `CompileError` with the log.
SharedLibrary build_library(const std::string& source, Cpu cpu, const std::string& compiler,
                            const DiskCache& cache);

}  // namespace tilewright::cpu
