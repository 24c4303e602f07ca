#include "bench/hardware.h"

#include <fmt/format.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "bench/cublas.h"
#include "cpu/c_compiler.h"
#include "cpu/processor.h"
#include "cpu/thread_pool.h"
#include "cuda/device.h"
#include "cuda/nvrtc.h"
#include "support/files.h"

namespace tilewright::bench {
namespace {

/// What follows the first line that starts with `key`, in one of Linux's tables.
std::string look_up(const std::string& path, std::string_view key) {
  std::ifstream table(path);
  for (std::string line; std::getline(table, line);) {
    if (line.starts_with(key))
      return line.substr(std::min(line.find_first_not_of(" \t:", key.size()), line.size()));
  }
  return "";
}

/// As NVML writes it. It holds whatever `CUDA_VISIBLE_DEVICES` does to the numbers.
std::string uuid_of(int index) {
  const std::array<uint8_t, 16> bytes = cuda::CudaDevice::get(index).uuid();
  std::string text = format("{:02x}", fmt::join(bytes, ""));
  for (const int place : {20, 16, 12, 8}) text.insert(place, "-");
  return "GPU-" + text;
}

Json describe_gpu(const Settings& settings) {
  if (environment("CUDA_LAUNCH_BLOCKING").value_or("0") != "0")
    fail("with CUDA_LAUNCH_BLOCKING set, the host's time would count: unset it");
  const DeviceProperties gpu = Device::get({DeviceId::Cuda, settings.device}).properties();
  int driver = 0;
  cuda::Driver::get().version(&driver);
  const auto [major, minor] = cuda::nvrtc_version(cuda::find_nvrtc(settings.library_folders));
  Json machine{{"hardware",
                {{"name", gpu.name},
                 {"uuid", uuid_of(settings.device)},
                 {"processors", gpu.processors},
                 {"memory_bytes", gpu.memory_bytes}}},
               {"software",
                {{"cuda_driver", format("{}.{}", driver / 1000, driver % 1000 / 10)},
                 {"nvrtc", format("{}.{}", major, minor)}}}};
  if (const auto version = cublas_version(settings)) machine["software"]["cublaslt"] = *version;

  const cuda::CudaDevice& device = cuda::CudaDevice::get(settings.device);
  const auto giga = [&](int id) { return device.attribute(id) * 1e-6; };
  machine["limits"]["gbps"] =
      giga(cuda::kDeviceMemoryKilohertz) * device.attribute(cuda::kDeviceMemoryBusBits) / 4;
  // Dense 16-bit operations for each cycle of a multiprocessor: an A100's, and twice that.
  if (gpu.compute_capability == 80 || gpu.compute_capability == 90) {
    const double tflops = giga(cuda::kDeviceClockKilohertz) * gpu.processors * 2.048;
    machine["limits"]["tflops"] = gpu.compute_capability == 80
                                      ? Json{{"bf16", tflops}}
                                      : Json{{"bf16", 2 * tflops}, {"e4m3", 4 * tflops}};
  }
  return machine;
}

Json describe_cpu(Cpu cpu) {
  if (!cpu::host_cpu().has(cpu.variant))
    fail(format("this processor cannot run `cpu:{}`: use `--target cpu`", cpu.name()));
  const std::optional<std::string> compiler = cpu::find_c_compiler(cpu);
  if (!compiler)
    fail("target `cpu` needs a C compiler: install gcc or clang, or set TILEWRIGHT_CC");
  const std::string model = look_up("/proc/cpuinfo", "model name");
  return {{"hardware", {{"name", model.empty() ? "cpu" : model}, {"threads", cpu::thread_count()}}},
          {"software", {{"cc", std::filesystem::canonical(*compiler).filename()}}}};
}

}  // namespace

Json describe_machine(const Target& target, const Settings& settings) {
  if (target.kind == Target::Simulator)
    fail("the simulator's time means nothing: the target must be `cuda` or `cpu`");
  Json machine = target.kind == Target::Cuda ? describe_gpu(settings) : describe_cpu(target.cpu);
  machine["hardware"]["target"] = target.str();
  return machine;
}

size_t cache_bytes(DeviceId device) {
  if (device.kind == DeviceId::Cuda)
    return cuda::CudaDevice::get(device.index).attribute(cuda::kDeviceL2Bytes);
  size_t kibibytes = 0;
  for (int level = 0; level < 5; ++level) {
    const std::string path = format("/sys/devices/system/cpu/cpu0/cache/index{}/size", level);
    kibibytes = std::max<size_t>(kibibytes, std::atol(look_up(path, "").c_str()));
  }
  constexpr size_t kUsualBytes = size_t{32} << 20;
  return kibibytes > 0 ? kibibytes << 10 : kUsualBytes;
}

double free_bytes(DeviceId device) {
  if (device.kind == DeviceId::Cuda) {
    const cuda::CudaDevice::Current current(cuda::CudaDevice::get(device.index));
    size_t free = 0;
    size_t total = 0;
    cuda::Driver::get().check(cuda::Driver::get().free_memory(&free, &total),
                              "ask for free memory");
    return static_cast<double>(free);
  }
  // A container's or a batch job's limit does not show in the machine's figure.
  const std::string group = "/sys/fs/cgroup" + look_up("/proc/self/cgroup", "0::");
  auto least = static_cast<double>(Device::get(device).properties().memory_bytes);
  for (const double bytes :
       {1024 * std::atof(look_up("/proc/meminfo", "MemAvailable").c_str()),
        std::atof(look_up(group + "/memory.max", "").c_str()),
        std::atof(look_up("/sys/fs/cgroup/memory/memory.limit_in_bytes", "").c_str())}) {
    if (bytes > 0) least = std::min(least, bytes);
  }
  return least;
}

}  // namespace tilewright::bench
