#include "cpu/c_compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <sstream>
#include <system_error>

#include "cpu/processor.h"
#include "support/check.h"
#include "support/files.h"

extern char** environ;  // NOLINT(readability-redundant-declaration): only glibc declares it

namespace tilewright::cpu {
namespace {

namespace fs = std::filesystem;

std::optional<std::string> find_program(const std::string& name) {
  const auto runs = [](const std::string& path) {
    std::error_code error;
    return fs::is_regular_file(path, error) && access(path.c_str(), X_OK) == 0;
  };
  if (name.find('/') != std::string::npos) return runs(name) ? std::optional(name) : std::nullopt;
  std::istringstream folders(environment("PATH").value_or("/usr/bin:/bin"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (std::string path = format("{}/{}", folder, name); !folder.empty() && runs(path))
      return path;
  }
  return std::nullopt;
}

std::vector<std::string> flags_for(Cpu cpu) {
  std::vector<std::string> flags{"-std=gnu11",
                                 "-O2",
                                 "-w",
                                 "-pipe",
                                 "-fwrapv",
                                 "-fno-strict-aliasing",
                                 "-ffp-contract=off",
                                 "-fno-math-errno",
                                 "-fno-tree-vectorize",
                                 "-fno-stack-protector"};
  if (cpu.variant == Cpu::Wasm) {
    // The stack lies first, so that it cannot overflow into data. Bulk memory stands in for
    // `memcpy`.
    flags.insert(flags.end(), {"--target=wasm32", "-msimd128", "-mbulk-memory", "-msign-ext",
                               "-mnontrapping-fptoint", "-nostdlib", "-fvisibility=default",
                               "-Wl,--no-entry,--export-dynamic,--export=__heap_base,--strip-all",
                               "-Wl,--stack-first,-z,stack-size=1048576"});
    return flags;
  }
  flags.insert(flags.end(), {"-shared", "-fPIC"});
  for (const std::string& extension : x86_extensions(cpu)) flags.push_back("-m" + extension);
  if (cpu.has(Cpu::Avx512)) flags.emplace_back("-mprefer-vector-width=512");
  if (cpu.has(Cpu::NeonDot)) flags.emplace_back("-march=armv8.2-a+dotprod");
  return flags;
}

/// Runs a program to its end, with all that it prints going to `log`. Returns whether it succeeded,
/// as far as this process may know: one that ignores SIGCHLD is told nothing.
bool run_program(std::vector<std::string> command, const std::string& log) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &files, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    throw CompileError(Loc::unknown(), format("cannot run the C compiler {}: {}", command[0],
                                              std::generic_category().message(error)))
        .hint("set TILEWRIGHT_CC to gcc or clang");
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

std::string compile(const std::string& source, Cpu cpu, std::vector<std::string> command) {
  const TemporaryFolder folder;
  const std::string input = folder.write("kernel.c", source);
  const std::string output = folder.path() + "/kernel.so";
  const std::string log = folder.path() + "/log";
  command.insert(command.end(), {input, "-o", output});
  const bool is_wasm = cpu.variant == Cpu::Wasm;
  if (!is_wasm) command.emplace_back("-lm");
  const std::optional<std::string> binary =
      run_program(command, log) ? read_file(output) : std::nullopt;
  if (binary && !binary->empty()) return *binary;
  throw CompileError(Loc::unknown(),
                     format("{} failed to compile a kernel for `cpu:{}`:\n{}", command[0],
                            cpu.name(), read_file(log).value_or("").substr(0, 2000)))
      .hint(is_wasm
                ? "it needs lld, and has no C library for printing or for `exp` and its kin in f64"
                : "set TILEWRIGHT_CC to a newer gcc or clang, or TILEWRIGHT_TARGET to "
                  "`cpu:scalar` or `sim`");
}

}  // namespace

std::vector<std::string> x86_extensions(Cpu cpu) {
  std::vector<std::string> names;
  if (cpu.has(Cpu::Avx2)) names = {"avx2", "fma", "f16c"};
  if (cpu.has(Cpu::Avx512))
    names.insert(names.end(), {"avx512f", "avx512bw", "avx512dq", "avx512vl"});
  if (cpu.has(Cpu::Avx512Vnni)) names.emplace_back("avx512vnni");
  if (cpu.has(Cpu::Avx512Bf16)) names.emplace_back("avx512bf16");
  return names;
}

std::optional<std::string> find_c_compiler(Cpu cpu) {
  const std::optional<std::string> named = environment("TILEWRIGHT_CC");
  if (cpu.variant == Cpu::Wasm && named.value_or("").find("clang") == std::string::npos) {
    if (std::optional<std::string> path = find_program("clang")) return path;
    throw CompileError(Loc::unknown(), "`cpu:wasm` needs clang, which is not on the PATH")
        .hint("install clang and lld, or set TILEWRIGHT_CC to a clang");
  }
  if (named) {
    if (std::optional<std::string> path = find_program(*named)) return path;
    throw CompileError(Loc::unknown(), format("TILEWRIGHT_CC is `{}`, which is no program", *named))
        .hint("give the name or the path of gcc or clang, with no arguments");
  }
  if (cpu.variant != Cpu::Scalar && cpu.is_arm() != host_cpu().is_arm()) {
    const char* cross = cpu.is_arm() ? "aarch64-linux-gnu-gcc" : "x86_64-linux-gnu-gcc";
    if (std::optional<std::string> path = find_program(cross)) return path;
    throw CompileError(
        Loc::unknown(),
        format("`cpu:{}` needs {}, and is code that this processor cannot run", cpu.name(), cross))
        .hint(format("compile for `cpu`, which here means `cpu:{}`", quickest_cpu().name()));
  }
  for (const char* name : {"cc", "gcc", "clang"}) {
    if (std::optional<std::string> path = find_program(name)) return path;
  }
  return std::nullopt;
}

SharedLibrary build_library(const std::string& source, Cpu cpu, const std::string& compiler,
                            const DiskCache& cache) {
  std::vector<std::string> command = flags_for(cpu);
  command.insert(command.begin(), compiler);
  // Machines of both families may share a cache, and `scalar` code differs between them.
  std::error_code error;
  std::string key = format("shared library, on {}, by {} bytes of\n",
                           host_cpu().is_arm() ? "Arm" : "x86", fs::file_size(compiler, error));
  for (const std::string& word : command) key += word + "\n";

  bool cached = true;
  DiskCache::Entry entry = cache.get(key + source, [&] {
    cached = false;
    return DiskCache::Entry{compile(source, cpu, command)};
  });
  return {std::move(entry.at(0)), cached};
}

}  // namespace tilewright::cpu
