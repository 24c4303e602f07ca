#include "sim/simulator.h"

#include <charconv>

#include "runtime/host.h"
#include "sim/scheduler.h"
#include "sim/tma.h"
#include "sim/translator.h"
#include "support/check.h"
#include "support/files.h"

namespace tilewright::sim {
namespace {

/// The memory that a call has allocated, and which of its bytes nothing has written yet.
struct Unwritten {
  Blank memory;
  std::vector<uint8_t> flags;
};
using CallState = std::vector<Unwritten>;

uint64_t schedule_from_environment() {
  const std::string text = environment("TILEWRIGHT_SCHEDULE").value_or("0");
  uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  if (error == std::errc{} && *end == '\0') return seed;
  throw Error(Loc::unknown(), format("TILEWRIGHT_SCHEDULE is a whole number, not `{}`", text));
}

Setup::Global measure(const Code::Global& global, void* data, const Dispatch& dispatch) {
  Setup::Global out{static_cast<uint8_t*>(data)};
  for (Unwritten& blank : *static_cast<CallState*>(dispatch.state.get())) {
    if (blank.memory.data != data) continue;
    out.undefined = blank.flags.data();
    out.is_scratch = !blank.memory.is_output;
  }
  out.is_scratch |= global.is_workspace;
  for (const Formula& extent : global.shape) out.shape.push_back(extent(dispatch.values));
  int64_t last = 0;
  for (size_t d = 0; d < global.storage_shape.size(); ++d) {
    const int64_t extent = global.storage_shape[d](dispatch.values);
    if (extent == 0) return out;
    last += (extent - 1) * global.storage_strides[d](dispatch.values);
  }
  out.bits = ((last + 1) * storage(global.buffer)->type.total_bits() + 7) / 8 * 8;
  return out;
}

/// A caller may pass one tensor for two parameters, so this goes by addresses.
void watch_what_is_written(Setup& setup) {
  for (size_t i = 0; i < setup.globals.size(); ++i) {
    if (!setup.code->globals[i].written) continue;
    const auto begin = reinterpret_cast<uintptr_t>(setup.globals[i].data);
    const uintptr_t end = begin + setup.globals[i].bits / 8;
    for (Setup::Global& other : setup.globals) {
      const auto start = reinterpret_cast<uintptr_t>(other.data);
      other.is_watched |= start < end && begin < start + other.bits / 8;
    }
  }
}

Setup prepare(const std::shared_ptr<const Code>& code, const Dispatch& dispatch, uint64_t schedule,
              bool checks) {
  Setup setup{code,
              dispatch.state,
              Policy(checks ? environment("TILEWRIGHT_CHECK").value_or("") : "off,assertion=error"),
              schedule != 0 ? schedule : schedule_from_environment(),
              dispatch.grid,
              {code->constants.rbegin(), code->constants.rend()}};
  setup.initial_registers.resize(code->constants.size() + code->registers);
  Register* file = &setup.initial_registers[code->constants.size()];
  for (const auto& [place, symbol] : code->scalars) {
    const int64_t bits = dispatch.values.at(symbol);
    for (int word = 0; word < place.words(); ++word)
      file[place.index + word] = broadcast(bits >> 32 * word);
  }
  for (const Code::Global& global : code->globals) {
    const bool is_mapped = setup.globals.size() < dispatch.maps.size();
    void* data = nullptr;
    if (!global.buffer->is_addressed)
      data = is_mapped ? dispatch.maps[global.argument].base : dispatch.tensors[global.argument];
    setup.globals.push_back(measure(global, data, dispatch));
  }
  watch_what_is_written(setup);
  setup.maps.assign(dispatch.maps.begin(), dispatch.maps.end());
  try {
    for (const TensorMapSpec& map : setup.maps) check_tensor_map(map);
  } catch (const Fault& fault) {
    throw make_finding(fault.check, dispatch.values.symbols().loc(), fault.what());
  }
  return setup;
}

void mark_overlaps(Code& dependent, const Code& before) {
  for (Code::Global& ours : dependent.globals) {
    for (const Code::Global& theirs : before.globals) {
      ours.is_in_use_before |=
          storage(ours.buffer) == storage(theirs.buffer) && (ours.written || theirs.written);
    }
  }
}

class Simulator final : public Module {
 public:
  Simulator(const Program& lowered, const Symbols& symbols, const Settings& settings)
      : checks_(settings.checks), survey_(settings.survey) {
    for (const Launch& kernel : lowered.kernels) {
      Code code = Translator::translate(kernel, symbols, settings.sm);
      if (kernel.dependent && !kernels_.empty()) mark_overlaps(code, *kernels_.back());
      kernels_.push_back(std::make_shared<Code>(std::move(code)));
    }
  }

  Handle begin_call(std::span<const Blank> blanks, const LaunchOptions& options) override {
    const auto state = std::make_shared<CallState>();
    for (const Blank& blank : blanks) {
      if (blank.bytes > 0 && checks_ && survey_ == nullptr)
        state->push_back({blank, std::vector<uint8_t>(blank.bytes)});
    }
    Host::enqueue(options.stream, [state] {
      for (auto& [memory, flags] : *state) {
        std::memset(memory.data, kPoison, memory.bytes);
        std::ranges::fill(flags, 1);
      }
    });
    return state;
  }

  int resident_blocks(size_t /*kernel*/, DeviceId /*device*/, Caller* /*caller*/) override {
    return survey_ != nullptr ? kMostResidentBlocks : kResidentBlocks;
  }

  void launch(const Dispatch& dispatch, DeviceId /*device*/,
              const LaunchOptions& options) override {
    if (survey_ != nullptr) {
      Setup setup = prepare(kernels_[dispatch.kernel], dispatch, 0, false);
      setup.policy = Policy("off");
      setup.survey = &survey_->launches[dispatch.kernel];
      Grid grid(setup);
      return survey_grid(grid);
    }
    // A graph that captures the launch outlives the caller.
    const auto loan =
        std::make_shared<Interruptible*>(dynamic_cast<Interruptible*>(options.caller));
    run_blocking(options.caller, [&] {
      Setup setup = prepare(kernels_[dispatch.kernel], dispatch, options.schedule, checks_);
      Host::enqueue(options.stream, [setup = std::move(setup), lent = std::weak_ptr(loan)] {
        Grid grid(setup);
        run_grid(grid, [&] {
          if (const auto caller = lent.lock(); caller && *caller != nullptr) (*caller)->poll();
        });
      });
    });
  }

 private:
  bool checks_;
  Survey* survey_;
  std::vector<std::shared_ptr<const Code>> kernels_;
};

}  // namespace

std::unique_ptr<Module> make_module(const Program& lowered, const Symbols& symbols,
                                    const Settings& settings) {
  return std::make_unique<Simulator>(lowered, symbols, settings);
}

}  // namespace tilewright::sim
