// One form of a program: lowered for a target and a set of failed guards, and ready to run.
#pragma once

#include "driver/target.h"
#include "runtime/cache.h"
#include "runtime/plan.h"
#include "tilewright/compile.h"

namespace tilewright {

/// What all the variants of a program are built with. The environment is read once.
struct Toolchain {
  Target target;
  DiskCache cache;
  std::optional<std::string> dump_folder;
  std::string nvrtc_path;                 ///< For `cuda`.
  std::optional<std::string> c_compiler;  ///< For `cpu`.
  std::optional<Remark> fallback;         ///< Why `cpu` leaves the program to the simulator.

  Toolchain(const Program& program, const CompileOptions& options);

  /// Those that choose between the variants.
  std::vector<Guard> guards_of(const Program& program) const;
};

/// What a kernel's variants are made from. It lives as long as the kernel.
struct Origin {
  const Program& program;
  const Toolchain& toolchain;
  const Signature& signature;

  static Origin of(const CompiledKernel& kernel);
  Program lower(const std::vector<bool>& failed_guards) const;
};

struct Variant {
  Plan plan;
  std::unique_ptr<Module> module;
  CompileReport report;
  std::vector<Choice> choices;  ///< Of lowering. Empty if the disk cache made that unnecessary.
};

Variant build_variant(const Program& program, const Symbols& symbols,
                      const std::vector<bool>& failed_guards, const Toolchain& toolchain);

}  // namespace tilewright
