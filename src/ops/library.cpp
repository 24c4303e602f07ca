#include "ops/library.h"

#include <algorithm>
#include <future>
#include <map>
#include <thread>
#include <utility>

#include "cpu/c_compiler.h"
#include "ops/recording.h"
#include "runtime/plan.h"
#include "support/check.h"
#include "support/files.h"
#include "tilewright/ops.h"

namespace tilewright::ops {
namespace {

constexpr int kH100Processors = 132;

std::mutex settings_mutex;
std::vector<std::string> library_folders;
thread_local Rehearsal* innermost = nullptr;
thread_local const Recording* recording = nullptr;

Machine describe(DeviceId device) {
  const DeviceProperties properties = Device::get(device).properties();
  const bool is_gpu = device.kind == DeviceId::Cuda;
  Target target =
      Target::choose(is_gpu ? format("cuda:sm_{}", properties.compute_capability) : "cpu");
  // The simulator would get a CPU's kernels anyway, but has no room for their tiles.
  if (target.kind == Target::Host && !cpu::find_c_compiler(target.cpu))
    target = {Target::Simulator};
  return {target, is_gpu || target.kind == Target::Host ? properties.processors : kH100Processors};
}

/// Kernels are known by their machine's address, so it lives as long as the process.
const Machine& imagine(const Target& target, std::optional<int> processors) {
  const DeviceId device{target.device_kind()};
  const bool is_here = device.kind == DeviceId::Host || Device::cuda_count() > 0;
  if (!processors)
    processors = is_here ? Device::get(device).properties().processors : kH100Processors;
  static std::map<std::pair<std::string, int>, Machine> known;
  const std::lock_guard lock(settings_mutex);
  return known.try_emplace({target.str(), *processors}, Machine{target, *processors}).first->second;
}

CompileOptions options_for(const Machine& machine) {
  const std::lock_guard lock(settings_mutex);
  return {machine.target.str(), library_folders};
}

}  // namespace

Recording::Recording(const Target& target, std::optional<int> processors, exporting::Trace& trace)
    : machine(imagine(target, processors)), trace(trace) {
  TILE_CHECK(recording == nullptr && innermost == nullptr);
  recording = this;
}
Recording::~Recording() { recording = nullptr; }
const Recording* Recording::current() { return recording; }

const Machine& Machine::of(DeviceId device) {
  if (recording != nullptr) return recording->machine;
  static std::map<std::tuple<DeviceId::Kind, int, std::optional<std::string>>, Machine> known;
  const std::tuple key{device.kind, device.index, environment("TILEWRIGHT_TARGET")};
  const std::lock_guard lock(settings_mutex);
  const auto found = known.find(key);
  return (found != known.end() ? found : known.emplace(key, describe(device)).first)->second;
}

void set_library_folders(std::vector<std::string> folders) {
  const std::lock_guard lock(settings_mutex);
  library_folders = std::move(folders);
}

const CompiledKernel& LazyKernel::get(Caller* caller) {
  if (!is_ready_) {
    run_blocking(caller, [&] {
      const std::lock_guard lock(mutex_);
      if (!code_) code_ = compile(build_(), options_for(machine_));
      is_ready_ = true;
    });
  }
  return *code_;
}

Argument to_argument(const Operand& operand) {
  if (const auto* tensor = std::get_if<Strided>(&operand))
    return tensor->is_absent() ? Argument() : tensor->view();
  if (const auto* integer = std::get_if<int64_t>(&operand)) return *integer;
  return std::get<double>(operand);
}

Rehearsal::Rehearsal() : outer_(std::exchange(innermost, this)) {}
Rehearsal::~Rehearsal() { innermost = outer_; }
Rehearsal* Rehearsal::current() { return innermost; }

void Rehearsal::note(LazyKernel& kernel, std::span<const Operand> operands) {
  Launch launch{&kernel, {operands.begin(), operands.end()}};
  // No memory is touched, so a machine without a GPU can fill the disk cache for one.
  for (Operand& operand : launch.operands) {
    if (auto* tensor = std::get_if<Strided>(&operand))
      tensor->device.kind = kernel.machine().target.device_kind();
  }
  const bool is_new = std::ranges::find(firsts_, &kernel, &Launch::kernel) == firsts_.end();
  (is_new ? firsts_ : repeats_).push_back(std::move(launch));
}

std::vector<Remark> Rehearsal::compile() const {
  const size_t count = firsts_.size() + repeats_.size();
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) {
      const Launch& launch = i < firsts_.size() ? firsts_[i] : repeats_[i - firsts_.size()];
      std::vector<Argument> arguments;
      for (const Operand& operand : launch.operands) arguments.push_back(to_argument(operand));
      launch.kernel->get(nullptr).prepare(arguments);
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<size_t>(std::thread::hardware_concurrency(), count))
    helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();

  std::vector<Remark> remarks;
  for (const Launch& launch : firsts_)
    std::ranges::copy(launch.kernel->get(nullptr).report().remarks, std::back_inserter(remarks));
  return remarks;
}

std::vector<Remark> precompile(const std::function<void()>& calls) {
  Rehearsal rehearsal;  // NOLINT(misc-const-correctness): the calls add to it.
  calls();
  return rehearsal.compile();
}

}  // namespace tilewright::ops
