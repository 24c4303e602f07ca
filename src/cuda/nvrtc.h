// CUDA C++ to a cubin, through NVRTC and the disk cache.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/cache.h"

namespace tilewright::cuda {

struct Cubin {
  std::string binary;
  std::string log;  ///< What NVRTC and ptxas said.
  bool cached = false;
};

/// The path of one of CUDA's libraries, which is not loaded. It is looked for in `folders`, then
/// under `CUDA_HOME` and `CUDA_PATH`, on `LD_LIBRARY_PATH`, and in the usual places.
std::optional<std::string> find_library(std::string_view name,
                                        std::span<const std::string> folders);
/// Throws a `CompileError` if there is none.
std::string find_nvrtc(std::span<const std::string> folders);

/// Its major and its minor number.
std::pair<int, int> nvrtc_version(const std::string& path);

/// Compiles for an architecture such as `sm_90a`, with no multiply and add fused unless the source
/// says so. A hit in the cache does not load the library. Throws a `CompileError` with the log.
Cubin build_cubin(const std::string& source, std::string_view architecture,
                  const std::string& nvrtc_path, const DiskCache& cache);

/// What ptxas reported about one kernel function.
struct FunctionReport {
  int registers = 0;
  std::vector<std::string> slow_forms;  ///< Spills, and wgmmas that it would not overlap.
};

FunctionReport read_ptxas_log(std::string_view log, std::string_view function);

}  // namespace tilewright::cuda
