#include "sim/simulator.h"

#include "runtime/host.h"
#include "sim/scheduler.h"
#include "sim/tma.h"
#include "sim/translator.h"
#include "support/files.h"

namespace tilewright::sim {
namespace {

Grid::Global measure(const Code::Global& global, const Dispatch& dispatch) {
  Grid::Global out{static_cast<uint8_t*>(dispatch.tensors[global.argument])};
  for (const Formula& extent : global.shape) out.shape.push_back(extent(dispatch.values));
  int64_t last = 0;
  for (size_t d = 0; d < global.storage_shape.size(); ++d) {
    const int64_t extent = global.storage_shape[d](dispatch.values);
    if (extent == 0) return out;
    last += (extent - 1) * global.storage_strides[d](dispatch.values);
  }
  out.bits = ((last + 1) * global.storage_element_bits + 7) / 8 * 8;
  return out;
}

/// The grid owns all that it needs, so that a graph can run it after the call has returned.
Grid prepare(const std::shared_ptr<const Code>& code, const Dispatch& dispatch) {
  Grid grid{code, dispatch.grid, {code->constants.rbegin(), code->constants.rend()}};
  grid.initial_registers.resize(code->constants.size() + code->registers);
  Register* file = &grid.initial_registers[code->constants.size()];
  for (const auto& [place, symbol] : code->scalars) {
    const int64_t bits = dispatch.values.at(symbol);
    for (int word = 0; word < place.words(); ++word)
      file[place.index + word] = broadcast(bits >> 32 * word);
  }
  for (const Code::Global& global : code->globals)
    grid.globals.push_back(measure(global, dispatch));
  grid.maps.assign(dispatch.maps.begin(), dispatch.maps.end());
  try {
    for (const TensorMapSpec& map : grid.maps) check_tensor_map(map);
  } catch (const Fault& fault) {
    throw CheckError(dispatch.values.symbols().loc(), fault.what());
  }
  grid.reports_undefined = environment("TILEWRIGHT_CHECK") != "off";
  return grid;
}

class Simulator final : public Module {
 public:
  Simulator(const Program& lowered, const Symbols& symbols, int sm) {
    for (const Launch& kernel : lowered.kernels) {
      kernels_.push_back(std::make_shared<Code>(Translator::translate(kernel, symbols, sm)));
    }
  }

  int resident_blocks(size_t /*kernel*/, DeviceId /*device*/, Caller* /*caller*/) override {
    return kResidentBlocks;
  }

  void launch(const Dispatch& dispatch, DeviceId /*device*/,
              const LaunchOptions& options) override {
    run_blocking(options.caller, [&] {
      Host::enqueue(options.stream, [grid = prepare(kernels_[dispatch.kernel],
                                                    dispatch)]() mutable { run_grid(grid); });
    });
  }

 private:
  std::vector<std::shared_ptr<const Code>> kernels_;
};

}  // namespace

std::unique_ptr<Module> make_module(const Program& lowered, const Symbols& symbols, int sm) {
  return std::make_unique<Simulator>(lowered, symbols, sm);
}

}  // namespace tilewright::sim
