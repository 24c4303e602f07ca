#include "driver/target.h"

#include "support/check.h"
#include "support/files.h"
#include "tilewright/device.h"

namespace tilewright {
namespace {

constexpr int kArchitectures[] = {80, 86, 87, 89, 90, 100, 103, 110, 120, 121};

Gpu first_gpu() {
  if (Device::cuda_count() == 0) return {};
  const DeviceProperties gpu = Device::get({DeviceId::Cuda}).properties();
  if (gpu.compute_capability >= kArchitectures[0]) return {gpu.compute_capability};
  throw CompileError(Loc::unknown(), format("{} is sm_{}, and target `cuda` needs sm_80 or later",
                                            gpu.name, gpu.compute_capability))
      .hint("target `sim` needs no GPU");
}

}  // namespace

Target Target::choose(const std::string& requested) {
  const auto overridden = environment("TILEWRIGHT_TARGET");
  std::string name = overridden.value_or(requested);
  if (name.empty()) name = Device::cuda_count() > 0 ? "cuda" : "sim";
  if (name == "cuda") return {false, first_gpu()};
  if (name == "sim") return {true};

  std::string known;
  for (const int sm : kArchitectures) {
    for (const bool simulated : {false, true}) {
      const Target target{simulated, {sm}};
      if (name == target.str() || name + "a" == target.str()) return target;
      if (simulated) known += " " + target.architecture();
    }
  }
  throw CompileError(Loc::unknown(), format("there is no target `{}`{}", name,
                                            overridden ? ", which TILEWRIGHT_TARGET names" : ""))
      .hint("use `cuda` or `sim`, alone or with a colon and one of:" + known);
}

std::string Target::architecture() const {
  return format("sm_{}{}", gpu.sm, gpu.is_hopper() ? "a" : "");
}

std::string Target::str() const { return (simulated ? "sim:" : "cuda:") + architecture(); }

}  // namespace tilewright
