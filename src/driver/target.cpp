#include "driver/target.h"

#include "cpu/processor.h"
#include "support/check.h"
#include "support/files.h"

namespace tilewright {
namespace {

constexpr int kArchitectures[] = {80, 86, 87, 89, 90, 100, 103, 110, 120, 121};

Gpu first_gpu() {
  if (Device::cuda_count() == 0) return {};
  const DeviceProperties gpu = Device::get({DeviceId::Cuda}).properties();
  if (gpu.compute_capability >= kArchitectures[0]) return {gpu.compute_capability};
  throw CompileError(Loc::unknown(), format("{} is sm_{}, and target `cuda` needs sm_80 or later",
                                            gpu.name, gpu.compute_capability))
      .hint("targets `cpu` and `sim` need no GPU");
}

}  // namespace

Target Target::choose(const std::string& requested) {
  const auto overridden = environment("TILEWRIGHT_TARGET");
  std::string name = overridden.value_or(requested);
  if (name.empty()) name = Device::cuda_count() > 0 ? "cuda" : "cpu";
  if (name == "cuda") return {Cuda, first_gpu()};
  if (name == "sim") return {Simulator};
  if (name == "cpu") return {Host, {}, cpu::quickest_cpu()};

  std::string gpus;
  for (const int sm : kArchitectures) {
    for (const Kind kind : {Cuda, Simulator}) {
      const Target target{kind, {sm}};
      if (name == target.str() || name + "a" == target.str()) return target;
      if (kind == Cuda) gpus += " " + target.architecture();
    }
  }
  std::string cpus;
  for (size_t variant = 0; variant < Cpu::kNames.size(); ++variant) {
    const Target target{Host, {}, {static_cast<Cpu::Variant>(variant)}};
    if (name == target.str()) return target;
    cpus += " " + target.architecture();
  }
  throw CompileError(Loc::unknown(), format("there is no target `{}`{}", name,
                                            overridden ? ", which TILEWRIGHT_TARGET names" : ""))
      .hint(format("use `cuda` or `sim`, alone or with a colon and one of:{}; or `cpu`, with:{}",
                   gpus, cpus));
}

std::string Target::architecture() const {
  if (kind == Host) return std::string(cpu.name());
  return format("sm_{}{}", gpu.sm, gpu.is_hopper() ? "a" : "");
}

std::string Target::str() const {
  constexpr std::array kKinds{"cuda", "sim", "cpu"};
  return format("{}:{}", kKinds[kind], architecture());
}

}  // namespace tilewright
