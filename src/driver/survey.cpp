#include "driver/survey.h"

#include <filesystem>

#include "cpu/c_compiler.h"
#include "cpu/processor.h"
#include "cpu/thread_pool.h"
#include "cuda/driver.h"
#include "cuda/nvrtc.h"
#include "driver/target.h"
#include "support/files.h"

namespace tilewright {
namespace {

[[noreturn]] void lack(const std::string& what) { throw Error(Loc::unknown(), what); }

Finding look(std::string subject, FunctionRef<std::string()> describe, std::string remedy,
             bool is_needed = true) {
  try {
    return {subject, describe()};
  } catch (const Error& error) {
    std::string_view text = error.what();
    text = text.substr(0, text.find("\nhint: "));
    text = text.substr(0, text.find_last_not_of('\n') + 1);
    if (text.starts_with("error: ")) text.remove_prefix(text.find(' ') + 1);
    return {std::move(subject), std::string(text), std::move(remedy), is_needed};
  }
}

std::string describe_processor() {
  const int threads = cpu::thread_count();
  return format("{}, {} thread{}", cpu::quickest_cpu().name(), threads, threads == 1 ? "" : "s");
}

std::string describe_c_compiler() {
  const Cpu variant = cpu::quickest_cpu();
  const std::optional<std::string> path = cpu::find_c_compiler(variant);
  if (!path) lack("none, so target `cpu` runs on the simulator, which is far slower");
  cpu::build_library("int answer(void) { return 42; }\n", variant, *path, DiskCache(""));
  return *path;
}

std::string describe_driver() {
  int version = 0;
  cuda::Driver::get().version(&version);
  std::string text = format("for CUDA {}.{}", version / 1000, version % 1000 / 10);
  if (version < 12000) lack(text + ", which is too old");
  for (int index = 0; index < Device::cuda_count(); ++index) {
    const DeviceProperties gpu = Device::get({DeviceId::Cuda, index}).properties();
    text += format("\ncuda:{} is {}: sm_{}, {} SMs, {} GiB", index, gpu.name,
                   gpu.compute_capability, gpu.processors, gpu.memory_bytes >> 30);
  }
  return text;
}

std::string describe_nvrtc(const std::vector<std::string>& folders) {
  const std::string path = cuda::find_nvrtc(folders);
  const auto [major, minor] = cuda::nvrtc_version(path);
  int driver = INT32_MAX;
  if (Device::cuda_count() > 0) cuda::Driver::get().version(&driver);
  const std::string text =
      format("{}.{}, {}", major, minor, std::filesystem::path(path).lexically_normal().string());
  if (major > driver / 1000)
    lack(format("{}, whose code a driver for CUDA {} cannot load", text, driver / 1000));
  cuda::build_cubin("__global__ void nothing() {}\n", "sm_90a", path, DiskCache(""));
  return text;
}

std::string describe_cache() {
  const DiskCache cache = DiskCache::from_environment();
  if (cache.folder().empty() || cache.limit_bytes() == 0) return "off";
  const std::string probe = cache.folder() + "/tilewright.probe";
  if (!write_file_atomically(probe, ""))
    lack(format("{} cannot be written, so each process compiles anew", cache.folder()));
  std::error_code gone;
  std::filesystem::remove(probe, gone);
  return format("{}, {} of {} MiB used", cache.folder(), cache.trim() >> 20,
                cache.limit_bytes() >> 20);
}

}  // namespace

std::vector<Finding> survey(const std::vector<std::string>& library_folders) {
  const Finding target = look(
      "target", [] { return Target::choose("").str(); },
      "unset TILEWRIGHT_TARGET, or set it to cuda, cpu or sim");
  const bool wants_gpu = target.found.starts_with("cuda");
  return {
      target,
      look("processor", describe_processor, "unset TILEWRIGHT_THREADS"),
      look("C compiler", describe_c_compiler,
           "install gcc or clang, or name one in TILEWRIGHT_CC; and let TMPDIR be writable",
           target.found.starts_with("cpu")),
      look("driver", describe_driver,
           "to run on a GPU, install NVIDIA's driver 525 or later; targets `cpu` and `sim` need "
           "none",
           wants_gpu),
      look(
          "NVRTC", [&] { return describe_nvrtc(library_folders); },
          "for target `cuda`, `pip install nvidia-cuda-nvrtc` (before driver 580, "
          "`nvidia-cuda-nvrtc-cu12`), or set CUDA_HOME",
          wants_gpu),
      look("cache", describe_cache,
           "set TILEWRIGHT_CACHE to a folder of your own, and TILEWRIGHT_CACHE_SIZE to a size or "
           "nothing"),
  };
}

}  // namespace tilewright
