#include "bench/service.h"

#include "bench/hardware.h"
#include "bench/station.h"
#include "ops/library.h"
#include "support/files.h"

namespace tilewright::bench {
namespace {

/// The operators take their target from the environment.
Target adopt_target(const Settings& settings) {
  std::string name =
      settings.target.empty() ? environment("TILEWRIGHT_TARGET").value_or("") : settings.target;
  if (name.empty()) name = Device::cuda_count() > 0 ? "cuda" : "cpu";
  if (name.starts_with("cuda") && Device::cuda_count() == 0)
    fail("there is no GPU, or no driver for it: `--target cpu` and `--plan` need none");
  if (name == "cuda")
    name += format(":sm_{}",
                   Device::get({DeviceId::Cuda, settings.device}).properties().compute_capability);
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads it as yet
  ::unsetenv("TILEWRIGHT_TARGET");
  const Target target = Target::choose(name);
  ::setenv("TILEWRIGHT_TARGET", target.str().c_str(), 1);
  // NOLINTEND(concurrency-mt-unsafe)
  return target;
}

class Service {
 public:
  Service(const Plan& plan, const Settings& settings) : plan_(plan), settings_(settings) {
    ops::set_library_folders(settings.library_folders);
    const Target target = adopt_target(settings);
    machine_ = describe_machine(target, settings);
    const bool is_gpu = target.kind == Target::Cuda;
    device_ = is_gpu ? DeviceId{DeviceId::Cuda, settings.device} : DeviceId();
    sensors_ = is_gpu ? sensors_of(machine_["hardware"]["uuid"]) : std::make_unique<Sensors>();
    if (const auto version = sensors_->driver_version()) machine_["software"]["driver"] = *version;
  }

  Json answer(const Json& request) {
    if (request == "describe") return machine_;
    if (request == "inspect")
      return inspect(*sensors_, settings_.allows_busy, std::chrono::seconds(1));
    if (!station_) station_.emplace(Device::get(device_), settings_, *sensors_);
    return station_->measure(plan_.cases.at(request.get<size_t>()));
  }

 private:
  const Plan& plan_;
  const Settings& settings_;
  Json machine_;
  DeviceId device_;
  std::unique_ptr<Sensors> sensors_;
  std::optional<Station> station_;
};

}  // namespace

Worker::Service start_service(const Plan& plan, const Settings& settings) {
  return std::bind_front(&Service::answer, std::make_shared<Service>(plan, settings));
}

}  // namespace tilewright::bench
