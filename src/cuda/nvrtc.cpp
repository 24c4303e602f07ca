#include "cuda/nvrtc.h"

#include <pthread.h>

#include <charconv>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <sstream>

#include <array>
#include "cuda/library.h"
#include "support/files.h"

namespace tilewright::cuda {
namespace {

namespace fs = std::filesystem;

/// The part of nvrtc.h that we use. Each function returns 0 on success.
struct Nvrtc {
  using Program = void*;

  Library library;
  int (*version)(int* major, int* minor) = library["nvrtcVersion"];
  const char* (*describe)(int result) = library["nvrtcGetErrorString"];
  int (*create)(Program*, const char* source, const char* name, int header_count,
                const char* const* headers,
                const char* const* header_names) = library["nvrtcCreateProgram"];
  int (*destroy)(Program*) = library["nvrtcDestroyProgram"];
  int (*compile)(Program, int count, const char* const* options) = library["nvrtcCompileProgram"];
  int (*log_size)(Program, size_t*) = library["nvrtcGetProgramLogSize"];
  int (*log)(Program, char*) = library["nvrtcGetProgramLog"];
  int (*cubin_size)(Program, size_t*) = library["nvrtcGetCUBINSize"];
  int (*cubin)(Program, char*) = library["nvrtcGetCUBIN"];
};

/// NVRTC comes with no standard library, and foreign code expects at least this much of one.
constexpr const char* kIntegers = R"(#pragma once
using int8_t = signed char; using int16_t = short; using int32_t = int; using int64_t = long long;
using uint8_t = unsigned char; using uint16_t = unsigned short; using uint32_t = unsigned;
using uint64_t = unsigned long long; using intptr_t = int64_t; using uintptr_t = uint64_t;
namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::intptr_t, ::uintptr_t, ::size_t, ::memcpy, ::memset;
}
)";
constexpr std::array kHeaderNames{"cstdint", "stdint.h", "cstddef", "cstring"};
constexpr std::array kHeaders{kIntegers, "#include <cstdint>\n", "#include <cstdint>\n",
                              "#include <cstdint>\n"};

/// Tells builds of NVRTC apart, wherever they are installed, without reading 100 MB.
std::string fingerprint(const std::string& path) {
  std::string start(4096, '\0');
  std::ifstream(path, std::ios::binary)
      .read(start.data(), static_cast<std::streamsize>(start.size()));
  std::error_code error;
  return format("{} ", fs::file_size(path, error)) + start;
}

/// NVRTC's parser takes kilobytes of stack for each level of an expression, which is more than the
/// caller's thread may have.
void run_on_large_stack(std::function<void()> work) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size_t{64} << 20);
  const auto start = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  if (pthread_t thread{}; pthread_create(&thread, &attributes, start, &work) == 0) {
    pthread_join(thread, nullptr);
  } else {
    work();
  }
  pthread_attr_destroy(&attributes);
}

DiskCache::Entry run_nvrtc(const std::string& path, const std::string& source,
                           std::vector<const char*> options) {
  const Nvrtc nvrtc{Library(path)};
  const auto [major, minor] = nvrtc_version(path);
  // NVRTC opens this by its bare name, which finds it only if it is loaded or on the search path.
  const fs::path builtins =
      fs::path(path).replace_filename(format("libnvrtc-builtins.so.{}.{}", major, minor));
  if (fs::exists(builtins)) Library{builtins};

  // Neither option changes the cubin. NVRTC's own cache would start the driver, and lose the log.
  if (std::pair(major, minor) >= std::pair(12, 4)) options.push_back("--minimal");
  if (major >= 13) options.push_back("--no-cache");

  // Foreign code may include CUDA's headers. They lie beside a toolkit's libraries, or in a wheel.
  const fs::path root = fs::path(path).parent_path().parent_path();
  const std::array folders{"-I" + (root / "include").string(),
                           "-I" + (root.parent_path() / "cuda_runtime/include").string()};
  for (const std::string& folder : folders) options.push_back(folder.c_str());

  Nvrtc::Program program = nullptr;
  int result = nvrtc.create(&program, source.c_str(), "kernel.cu", kHeaders.size(), kHeaders.data(),
                            kHeaderNames.data());
  const std::unique_ptr<Nvrtc::Program, int (*)(Nvrtc::Program*)> owner(&program, nvrtc.destroy);
  if (result == 0) {
    run_on_large_stack(
        [&] { result = nvrtc.compile(program, static_cast<int>(options.size()), options.data()); });
  }

  const auto fetch = [&](auto get_size, auto get) {
    size_t size = 0;
    get_size(program, &size);
    std::string content(size, '\0');
    if (size > 0) get(program, content.data());
    return content;
  };
  std::string log = fetch(nvrtc.log_size, nvrtc.log);
  std::erase(log, '\0');
  if (result != 0) {
    throw CompileError(Loc::unknown(), format("NVRTC {}.{} failed with {}:\n{}", major, minor,
                                              nvrtc.describe(result), log))
        .hint("set TILEWRIGHT_DUMP to a folder to see the source");
  }
  return {fetch(nvrtc.cubin_size, nvrtc.cubin), log};
}

/// The number that stands before `unit` in the line; 0 if there is none.
int number_before(std::string_view line, std::string_view unit) {
  const size_t end = line.find(unit);
  if (end == std::string_view::npos || end == 0) return 0;
  int number = 0;
  std::from_chars(line.data() + (line.rfind(' ', end - 1) + 1), line.data() + end, number);
  return number;
}

}  // namespace

std::optional<std::string> find_library(std::string_view name,
                                        std::span<const std::string> folders) {
  std::vector<std::string> places(folders.begin(), folders.end());
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto root = environment(variable)) {
      places.insert(places.end(), {*root + "/lib64", *root + "/lib"});
    }
  }
  std::istringstream search_path(environment("LD_LIBRARY_PATH").value_or(""));
  for (std::string place; std::getline(search_path, place, ':');) places.push_back(place);
  places.insert(places.end(), {"/usr/local/cuda/lib64", "/opt/cuda/lib64", "/usr/lib64",
                               "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu"});

  for (const std::string& place : places) {
    for (const int version : {13, 12}) {
      std::error_code error;
      std::string path = format("{}/{}.so.{}", place, name, version);
      if (fs::is_regular_file(path, error)) return path;
    }
  }
  return std::nullopt;
}

std::string find_nvrtc(std::span<const std::string> folders) {
  if (const std::optional<std::string> path = find_library("libnvrtc", folders)) return *path;
  throw CompileError(Loc::unknown(), "target `cuda` needs NVRTC 12 or 13, and there is none here")
      .hint("`pip install nvidia-cuda-nvrtc`, set CUDA_HOME to a toolkit, or use target `sim`");
}

std::pair<int, int> nvrtc_version(const std::string& path) {
  std::pair<int, int> numbers;
  Nvrtc{Library(path)}.version(&numbers.first, &numbers.second);
  return numbers;
}

Cubin build_cubin(const std::string& source, std::string_view architecture,
                  const std::string& nvrtc_path, const DiskCache& cache) {
  const std::string target = format("--gpu-architecture={}", architecture);
  const std::vector<const char*> options = {target.c_str(), "--std=c++17", "--fmad=false",
                                            "--ptxas-options=--verbose"};
  std::string key = "cubin and log\n" + fingerprint(nvrtc_path);
  for (const char* option : options) key += format("{}\n", option);

  bool cached = true;
  DiskCache::Entry entry = cache.get(key + source, [&] {
    cached = false;
    return run_nvrtc(nvrtc_path, source, options);
  });
  return {std::move(entry.at(0)), std::move(entry.at(1)), cached};
}

FunctionReport read_ptxas_log(std::string_view log, std::string_view function) {
  const std::string quoted = format("'{}'", function);
  FunctionReport report;
  std::istringstream lines{std::string(log)};
  bool inside = false;
  for (std::string line; std::getline(lines, line);) {
    const bool named = line.find(quoted) != std::string::npos;
    if (line.find("Compiling entry function") != std::string::npos) inside = named;

    // These come before the sections of the functions, and most name theirs.
    const size_t code = line.find("(C75");
    if (code != std::string::npos && (named || line.find("function '") == std::string::npos)) {
      report.slow_forms.push_back("ptxas: " + line.substr(code));
    }
    if (!inside) continue;
    report.registers = std::max(report.registers, number_before(line, " registers"));
    if (const int bytes = number_before(line, " bytes spill stores"); bytes > 0) {
      report.slow_forms.push_back(format("ptxas spills {} bytes of registers to memory", bytes));
    }
  }
  return report;
}

}  // namespace tilewright::cuda
