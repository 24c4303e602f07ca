#include "runtime/plan.h"

#include <algorithm>

#include "support/check.h"

namespace tilewright {
namespace {

Plan::Map plan_map(const Program& program, const TensorMap& map, const Symbols& symbols) {
  const size_t rank = map.box.size();
  TILE_CHECK(rank <= TensorMapSpec::kMaxRank && map.extents.size() == rank &&
             map.strides_bytes.size() + 1 == rank);
  TensorMapSpec fixed{.type = {Type::UInt, static_cast<uint8_t>(8 * map.element_bytes)},
                      .rank = static_cast<uint8_t>(rank),
                      .swizzle_bytes = static_cast<uint8_t>(std::max(map.swizzle_bytes, 16))};
  std::ranges::copy(map.box, fixed.box.begin());
  return {tensor_number(program, map.tensor), fixed, to_formulas(map.extents, symbols),
          to_formulas(map.strides_bytes, symbols)};
}

Plan::Launch plan_launch(const Program& program, const Launch& kernel, const Symbols& symbols) {
  std::vector<Binding> resident;
  if (kernel.resident.defined()) resident.push_back({kernel.resident, symbols[Symbols::kResident]});
  const auto formula = [&](const Expr& e) { return Formula(substitute(e, resident), symbols); };

  Plan::Launch launch{kernel.name,
                      {kernel.threads, static_cast<int>(kernel.shared_bytes), kernel.cluster,
                       kernel.cooperative, kernel.dependent}};
  for (const Expr& extent : kernel.grid) launch.grid.push_back(formula(extent));
  for (const TensorMap& map : kernel.tensor_maps)
    launch.maps.push_back(plan_map(program, map, symbols));
  for (const Buffer& tensor : kernel.tensors)
    launch.tensors.push_back(tensor_number(program, tensor));
  for (const Expr& scalar : kernel.scalars) launch.scalars.push_back(formula(scalar));
  return launch;
}

/// Nothing if the grid is empty.
std::optional<std::array<int64_t, 3>> grid_of(const Plan::Launch& launch, const Module& module,
                                              const SymbolValues& values) {
  std::array<int64_t, 3> grid = {1, 1, 1};
  for (size_t d = 0; d < launch.grid.size(); ++d) grid[d] = launch.grid[d](values);
  if (std::ranges::min(grid) <= 0) return std::nullopt;
  const std::array<int64_t, 3> most = module.largest_grid();
  if (std::ranges::equal(grid, most, std::less_equal())) return grid;
  throw ArgumentError(
      values.symbols().loc(),
      format("the grid of `{}` would be ({}, {}, {}), and the target allows ({}, {}, {})",
             launch.name, grid[0], grid[1], grid[2], most[0], most[1], most[2]))
      .hint("put the long dimension first");
}

TensorMapSpec spec_of(const Plan::Map& map, const Invocation& call) {
  TensorMapSpec spec = map.fixed;
  spec.base = call.tensors[map.tensor];
  for (size_t d = 0; d < spec.rank; ++d) spec.extents[d] = map.extents[d](call.values);
  for (size_t d = 1; d < spec.rank; ++d)
    spec.stride_bytes[d] = map.strides_bytes[d - 1](call.values);
  return spec;
}

}  // namespace

int tensor_number(const Program& program, const Buffer& tensor) {
  const auto& parameters = program.parameters;
  const auto parameter = std::ranges::find(parameters, tensor, &Parameter::tensor);
  if (parameter != parameters.end()) return static_cast<int>(parameter - parameters.begin());
  const auto workspace = std::ranges::find(program.workspaces, tensor, &Workspace::buffer);
  TILE_CHECK(workspace != program.workspaces.end());
  return static_cast<int>(std::ssize(parameters) + (workspace - program.workspaces.begin()));
}

Plan make_plan(const Program& lowered, const Symbols& symbols) {
  Plan plan;
  for (const auto& [buffer, cleared] : lowered.workspaces) {
    plan.workspaces.push_back(
        {buffer->name, buffer->type, to_formulas(buffer->shape, symbols), cleared});
  }
  for (const Launch& kernel : lowered.kernels)
    plan.launches.push_back(plan_launch(lowered, kernel, symbols));
  return plan;
}

void run(const Plan& plan, Module& module, Device& device, Invocation& call,
         const LaunchOptions& options, Arena& arena) {
  std::pmr::vector<Handle> scratch(&arena);
  for (const Plan::Scratch& workspace : plan.workspaces) {
    const auto shape = new_shape(workspace.name, workspace.shape, call.values, arena);
    const size_t bytes = bytes_of(workspace.type, shape);
    call.tensors.push_back(
        options.caller != nullptr
            ? options.caller->allocate(Caller::kWorkspace, workspace.type, shape)
            : scratch.emplace_back(device.allocate_scratch(bytes, options.stream)).get());
    workspace.cleared ? device.clear(call.tensors.back(), bytes, options.stream)
                      : call.blanks.push_back({call.tensors.back(), bytes, false});
  }
  const Handle state = module.begin_call(call.blanks, options);

  for (size_t index = 0; index < plan.launches.size(); ++index) {
    const Plan::Launch& launch = plan.launches[index];
    call.values[Symbols::kResident] = module.resident_blocks(index, call.device, options.caller);
    const auto grid = grid_of(launch, module, call.values);
    if (!grid) continue;

    std::pmr::vector<TensorMapSpec> maps(&arena);
    std::pmr::vector<void*> tensors(launch.tensors.size(), nullptr, &arena);
    std::pmr::vector<int64_t> scalars(launch.scalars.size(), &arena);
    maps.reserve(launch.maps.size());
    for (const Plan::Map& map : launch.maps) maps.push_back(spec_of(map, call));
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = call.tensors[launch.tensors[i]];
    for (size_t i = 0; i < scalars.size(); ++i) scalars[i] = launch.scalars[i](call.values);
    module.launch({index, *grid, maps, tensors, scalars, call.values, state}, call.device, options);
  }
}

}  // namespace tilewright
