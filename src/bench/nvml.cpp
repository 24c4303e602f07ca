#include "bench/health.h"
#include "cuda/library.h"

namespace tilewright::bench {
namespace {

// From nvml.h.
constexpr int kInsufficientSize = 7;
constexpr int kSmClock = 1;
constexpr int kCorrected = 0, kUncorrected = 1, kSinceLoading = 0;
/// The software's power cap, the hardware's slowdown, both for heat, and the power brake.
constexpr int64_t kCaps = 0x4 | 0x8 | 0x20 | 0x40 | 0x80;

/// Older drivers lack some functions, and many GPUs some answers.
class Nvml final : public Sensors {
 public:
  explicit Nvml(const std::string& uuid) {
    if (call("nvmlInit_v2") != 0 || call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &gpu_) != 0)
      fail("NVML does not know the GPU");
  }

  std::optional<int64_t> read(Gauge gauge) const override {
    switch (gauge) {
      case Processes: return processes();
      case Utilisation: return ask<unsigned>("nvmlDeviceGetUtilizationRates");
      case EccIsOn: return ecc_is_on();
      case CorrectedErrors:
      case UncorrectedErrors:
        return ask<uint64_t>("nvmlDeviceGetTotalEccErrors",
                             gauge == CorrectedErrors ? kCorrected : kUncorrected, kSinceLoading);
      case RemappingIsDue: return remapping_is_due();
      case PcieReplays: return ask<unsigned>("nvmlDeviceGetPcieReplayCounter");
      case Megahertz: return ask<unsigned>("nvmlDeviceGetClockInfo", kSmClock);
      case BoostMegahertz: return ask<unsigned>("nvmlDeviceGetMaxClockInfo", kSmClock);
      case IsCapped: return is_capped();
      case Celsius: return ask<unsigned>("nvmlDeviceGetTemperature", 0);
      case Milliwatts: return ask<unsigned>("nvmlDeviceGetPowerUsage");
    }
    return std::nullopt;
  }

  std::optional<std::string> driver_version() const override {
    std::array<char, 80> text{};
    if (call("nvmlSystemGetDriverVersion", text.data(), unsigned{text.size()}) != 0) return {};
    return text.data();
  }

 private:
  template <class... Arguments>
  int call(const char* name, Arguments... arguments) const {
    int (*const function)(Arguments...) = library_.find(name);
    return function != nullptr ? function(arguments...) : -1;
  }

  /// The answer, or the first of a pair.
  template <class Answer, class... Arguments>
  std::optional<int64_t> ask(const char* name, Arguments... arguments) const {
    std::array<Answer, 2> answer{};
    if (call(name, gpu_, arguments..., answer.data()) != 0) return std::nullopt;
    return static_cast<int64_t>(answer[0]);
  }

  /// The count that comes with too small a buffer includes room to spare.
  std::optional<int64_t> processes() const {
    struct Process {
      unsigned pid;
      uint64_t memory;
      unsigned gpu_instance, compute_instance;
    };
    std::array<Process, 64> list{};
    unsigned count = list.size();
    const int result = call("nvmlDeviceGetComputeRunningProcesses_v3", gpu_, &count, list.data());
    return result == 0 || result == kInsufficientSize ? std::optional(count) : std::nullopt;
  }

  std::optional<int64_t> ecc_is_on() const {
    int now = 0;
    return ask<int>("nvmlDeviceGetEccMode", &now) ? std::optional(now) : std::nullopt;
  }

  std::optional<int64_t> remapping_is_due() const {
    unsigned ignored = 0;
    unsigned is_pending = 0;
    const auto has_failed =
        ask<unsigned>("nvmlDeviceGetRemappedRows", &ignored, &ignored, &is_pending);
    return has_failed ? std::optional(*has_failed | is_pending) : std::nullopt;
  }

  std::optional<int64_t> is_capped() const {
    auto reasons = ask<uint64_t>("nvmlDeviceGetCurrentClocksEventReasons");
    if (!reasons) reasons = ask<uint64_t>("nvmlDeviceGetCurrentClocksThrottleReasons");
    return reasons ? std::optional<int64_t>((*reasons & kCaps) != 0) : std::nullopt;
  }

  cuda::Library library_{"libnvidia-ml.so.1"};
  void* gpu_ = nullptr;
};

}  // namespace

std::unique_ptr<Sensors> sensors_of(const std::string& uuid) {
  try {
    return std::make_unique<Nvml>(uuid);
  } catch (const Error&) {
    return std::make_unique<Sensors>();
  }
}

}  // namespace tilewright::bench
