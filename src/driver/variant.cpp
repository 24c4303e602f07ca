#include "driver/variant.h"

#include <chrono>
#include <mutex>

#include "cpu/c_compiler.h"
#include "cpu/lower.h"
#include "cpu/module.h"
#include "cuda/module.h"
#include "cuda/nvrtc.h"
#include "cuda/printer.h"
#include "gpu/lower.h"
#include "ir/print.h"
#include "ir/walk.h"
#include "sim/simulator.h"
#include "support/archive.h"
#include "support/build_id.h"
#include "support/files.h"
#include "support/hash.h"

namespace tilewright {
namespace {

class Stopwatch {
 public:
  /// Since the last call.
  double lap_ms() {
    const auto before = std::exchange(last_, std::chrono::steady_clock::now());
    return std::chrono::duration<double, std::milli>(last_ - before).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

/// Writes numbered files into a folder of the variant's own, if the user asked for them.
class Dump {
 public:
  Dump(const Toolchain& toolchain, const std::string& name, std::string_view identity) {
    if (!toolchain.dump_folder) return;
    folder_ = format("{}/{}-{}", *toolchain.dump_folder, name, content_hash(identity).substr(0, 8));
  }

  bool wanted() const { return !folder_.empty(); }

  /// Writes the IR after each pass that has changed it.
  std::function<void(std::string_view, const Launch&)> observer() {
    if (!wanted()) return {};
    return [this, last = std::string()](std::string_view pass, const Launch& kernel) mutable {
      std::string text = print(kernel.body);
      if (text != last) write(format("{}.ir", pass), text);
      last = std::move(text);
    };
  }

  void write(std::string_view name, std::string_view content) {
    if (!wanted() || write_file_atomically(format("{}/{:02}-{}", folder_, count_++, name), content))
      return;
    throw Error(Loc::unknown(), format("cannot write to {}, under TILEWRIGHT_DUMP", folder_));
  }

 private:
  std::string folder_;
  int count_ = 0;
};

/// All that is needed of a lowered program to run it, other than on the simulator.
struct Printed {
  struct Note {
    std::string file;
    int line = 0;
    std::string message;

    auto fields() { return std::tie(file, line, message); }
  };

  Plan plan;
  std::string source;
  std::vector<Note> remarks;
  std::vector<cpu::Failure> failures;

  auto fields() { return std::tie(plan, source, remarks, failures); }
};

/// Everything on which lowering depends. Remarks name lines, so those count too; a program that
/// has only moved is lowered again, and then finds its cubin by its source.
std::string identify(const Program& program, const std::vector<bool>& failed_guards,
                     const Target& target) {
  std::string key = format("lowered for {} by {}\n", target.str(), build_id());
  for (const bool failed : failed_guards) key += failed ? '1' : '0';
  key += print(program);
  std::string_view file;
  const auto add = [&](const Loc& loc) {
    if (file != loc.file) key += file = loc.file;
    key += format(":{}", loc.line);
  };
  add(program.loc);
  for (const Parameter& parameter : program.parameters) add(parameter.loc);
  for (const Launch& kernel : program.kernels) {
    add(kernel.loc);
    walk(kernel.body, [&](const Stmt& stmt) { add(stmt.loc()); });
  }
  return key;
}

/// `checks` is whether the simulator is to look for faults.
Program lower(const Program& program, const std::vector<bool>& failed_guards, const Target& target,
              bool checks, Dump& dump) {
  if (dump.wanted()) dump.write("source.ir", print(program));
  Program lowered = target.kind == Target::Host
                        ? cpu::lower(program, {target.cpu, failed_guards, dump.observer()})
                        : lower_for_gpu(program, {.gpu = target.gpu,
                                                  .failed_guards = failed_guards,
                                                  .portable_math = target.kind == Target::Simulator,
                                                  .audits = checks,
                                                  .verify = checks,
                                                  .observe = dump.observer()});
  TILE_CHECK(lowered.requirements.size() == program.requirements.size());
  if (dump.wanted()) dump.write("lowered.ir", print(lowered));
  return lowered;
}

void refuse_foreign_code(const Program& program, const Target& target) {
  for (const Launch& kernel : program.kernels) {
    walk(kernel.body, [&](const Stmt& stmt) {
      if (!is_call(stmt, Intrinsic::Foreign)) return;
      throw CompileError(stmt.loc(), format("`{}` is CUDA code, which target `{}` cannot run",
                                            stmt.as<Call>()->text, target.str()))
          .hint("compile for `cuda`, or write the function as a macro");
    });
  }
}

Printed print_for(const Target& target, const Program& lowered, const Symbols& symbols) {
  Printed printed{make_plan(lowered, symbols)};
  printed.source = target.kind == Target::Host ? cpu::print_c(lowered, target.cpu, printed.failures)
                                               : print_cuda(lowered, target.gpu);
  for (const auto& [loc, message] : lowered.remarks)
    printed.remarks.push_back({loc.file, loc.line, message});
  return printed;
}

/// Code for one architecture also runs on a later GPU, once NVRTC has compiled it for that one.
/// Hopper's own instructions run nowhere else.
std::string cubin_for(int sm, const CompileReport& built, const Toolchain& toolchain,
                      const Loc& loc) {
  const Gpu intended = toolchain.target.gpu;
  if (sm == intended.sm) return built.binary;
  const Target actual{Target::Cuda, {sm}};
  if (sm < intended.sm || intended.is_hopper()) {
    throw ArgumentError(loc, format("this kernel was compiled for {}, but the GPU is {}",
                                    built.target, actual.architecture()))
        .hint(format("compile it for `{}`", actual.str()));
  }
  return cuda::build_cubin(built.source, actual.architecture(), toolchain.nvrtc_path,
                           toolchain.cache)
      .binary;
}

void add_cubin(const Program& program, const Toolchain& toolchain, Variant& variant, Dump& dump) {
  CompileReport& report = variant.report;
  cuda::Cubin cubin = cuda::build_cubin(report.source, toolchain.target.architecture(),
                                        toolchain.nvrtc_path, toolchain.cache);
  dump.write("ptxas.txt", cubin.log);
  dump.write("kernel.cubin", cubin.binary);
  report.binary = std::move(cubin.binary);
  report.cached = cubin.cached;
  for (size_t i = 0; i < variant.plan.launches.size(); ++i) {
    const auto [registers, slow_forms] =
        cuda::read_ptxas_log(cubin.log, variant.plan.launches[i].name);
    const Loc& loc = i < program.kernels.size() ? program.kernels[i].loc : program.loc;
    report.registers = std::max(report.registers, registers);
    for (const std::string& message : slow_forms) report.remarks.push_back({loc, message});
  }
  variant.module = cuda::make_module(variant.plan, [report, toolchain, loc = program.loc](int sm) {
    return cubin_for(sm, report, toolchain, loc);
  });
}

void add_library(const Program& program, const Toolchain& toolchain,
                 std::vector<cpu::Failure> failures, Variant& variant) {
  CompileReport& report = variant.report;
  const Cpu cpu = toolchain.target.cpu;
  auto [binary, cached] =
      cpu::build_library(report.source, cpu, toolchain.c_compiler.value(), toolchain.cache);
  report.binary = std::move(binary);
  report.cached = cached;
  variant.module =
      cpu::make_module(variant.plan, report.binary, cpu, std::move(failures), program.loc);
}

/// Why target `cpu` must leave the program to the simulator, if it must.
std::optional<Remark> reason_to_simulate(const Program& program, const Toolchain& toolchain) {
  std::optional<Remark> reason = cpu::find_obstacle(program);
  if (!reason && !toolchain.c_compiler) {
    reason = {program.loc,
              format("there is no C compiler for `{}` (install gcc or clang, or set TILEWRIGHT_CC)",
                     toolchain.target.str())};
    static std::once_flag warned;
    std::call_once(warned, [&] {
      fmt::print(stderr, "tilewright: {}, so kernels run on the simulator, which is slow\n",
                 reason->message);
    });
  }
  if (reason) reason->message += ", so the kernel runs on the simulator, without checks";
  return reason;
}

}  // namespace

Toolchain::Toolchain(const Program& program, const CompileOptions& options)
    : target(Target::choose(options.target)),
      cache(DiskCache::from_environment()),
      dump_folder(environment("TILEWRIGHT_DUMP")) {
  if (target.kind == Target::Cuda) {
    nvrtc_path = cuda::find_nvrtc(options.library_folders);
    return;
  }
  refuse_foreign_code(program, target);
  if (target.kind == Target::Simulator) return;
  c_compiler = cpu::find_c_compiler(target.cpu);
  fallback = reason_to_simulate(program, *this);
}

std::vector<Guard> Toolchain::guards_of(const Program& program) const {
  return target.kind == Target::Host && !fallback ? cpu_guards(program) : guards(program);
}

Program Origin::lower(const std::vector<bool>& failed_guards) const {
  Dump dump(toolchain, program.name, identify(program, failed_guards, toolchain.target));
  return tilewright::lower(program, failed_guards, toolchain.target, false, dump);
}

Variant build_variant(const Program& program, const Symbols& symbols,
                      const std::vector<bool>& failed_guards, const Toolchain& toolchain) {
  Stopwatch stopwatch;
  const Target target = toolchain.fallback ? Target{Target::Simulator} : toolchain.target;
  const bool checks = toolchain.target.kind == Target::Simulator;
  const std::string identity = identify(program, failed_guards, target);
  Dump dump(toolchain, program.name, identity);

  // The simulator and a dump need the lowered program itself, which is not kept.
  const bool keep = target.kind != Target::Simulator && !dump.wanted() && !build_id().empty();
  Program lowered;
  const DiskCache::Entry entry = (keep ? toolchain.cache : DiskCache("")).get(identity, [&] {
    try {
      lowered = lower(program, failed_guards, target, checks, dump);
    } catch (CompileError& error) {
      if (!toolchain.fallback) throw;
      throw std::move(error).note(toolchain.fallback->loc, toolchain.fallback->message);
    }
    return DiskCache::Entry{to_bytes(print_for(target, lowered, symbols))};
  });
  auto [plan, source, remarks, failures] = from_bytes<Printed>(entry.at(0));
  dump.write(target.kind == Target::Host ? "kernel.c" : "kernel.cu", source);

  Variant variant{.plan = std::move(plan), .report = {toolchain.target.str(), std::move(source)}};
  variant.choices = lowered.choices;
  CompileReport& report = variant.report;
  for (const auto& [file, line, message] : remarks)
    report.remarks.push_back({Loc::in(file, line), message});
  if (toolchain.fallback) report.remarks = {*toolchain.fallback};
  for (const Plan::Launch& launch : variant.plan.launches) {
    report.shared_bytes = std::max(report.shared_bytes, launch.geometry.shared_bytes);
  }
  report.lowering_ms = stopwatch.lap_ms();

  if (target.kind == Target::Simulator) {
    variant.module = sim::make_module(lowered, symbols, {.sm = target.gpu.sm, .checks = checks});
  } else if (target.kind == Target::Host) {
    add_library(program, toolchain, std::move(failures), variant);
    dump.write("kernel.so", report.binary);
  } else {
    add_cubin(program, toolchain, variant, dump);
  }
  report.backend_ms = stopwatch.lap_ms();
  return variant;
}

}  // namespace tilewright
