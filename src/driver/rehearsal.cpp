#include "driver/rehearsal.h"

#include <cstring>

#include "runtime/plan.h"
#include "sim/simulator.h"
#include "support/check.h"

namespace tilewright {
namespace {

constexpr int kGuessedSize = 1024;
constexpr int kSector = 32;

std::vector<int64_t> constants(const std::vector<Expr>& all, const std::vector<Binding>& values) {
  std::vector<int64_t> result;
  result.reserve(all.size());
  for (const Expr& e : all) result.push_back(constant(substitute(e, values)));
  return result;
}

std::vector<int64_t> dense_strides(std::span<const int64_t> shape) {
  return constants(row_major_strides(to_exprs({shape.begin(), shape.end()})), {});
}

}  // namespace

Rehearsal::Rehearsal(const Program& program, std::span<const Argument> arguments)
    : signature_(program) {
  if (arguments.empty()) make_up(program);
  for (const Argument& argument : arguments) {
    const auto* view = std::get_if<TensorView>(&argument);
    if (view == nullptr) {
      arguments_.emplace_back(argument);
      continue;
    }
    Tensor tensor = measure(view->type, {view->shape.begin(), view->shape.end()},
                            view->strides == nullptr
                                ? dense_strides(view->shape)
                                : std::vector(view->strides, view->strides + view->shape.size()));
    const uint8_t* lowest = static_cast<const uint8_t*>(view->data) - tensor.start;
    const size_t skew = reinterpret_cast<uintptr_t>(lowest) % kSector;
    tensor.contents.resize(skew + tensor.bytes);
    Device& device = Device::get(view->device);
    device.copy(tensor.contents.data() + skew, lowest, tensor.bytes, nullptr);
    device.synchronize(nullptr);
    tensor.start += static_cast<int64_t>(skew);
    tensor.bytes += skew;
    arguments_.emplace_back(std::move(tensor));
  }
}

void Rehearsal::make_up(const Program& program) {
  const auto guess = [&](const Expr& e, const Expr& value) {
    for_each_node(e, [&](const Expr& node) {
      const auto names = [&](const Binding& binding) { return same(binding.var, node); };
      if (node->op == Op::Var && std::ranges::none_of(guesses_, names))
        guesses_.push_back({node, cast(node.type(), value)});
    });
  };
  for (const Parameter& parameter : program.parameters) {
    if (!parameter.tensor) continue;
    for (const Expr& extent : parameter.tensor->shape) guess(extent, kGuessedSize);
    const std::vector<Expr> dense = row_major_strides(parameter.tensor->shape);
    for (size_t d = 0; d < dense.size(); ++d)
      guess(parameter.tensor->strides[d], substitute(dense[d], guesses_));
  }
  for (const Launch& launch : program.kernels) {
    for (const Expr& extent : launch.grid) guess(extent, kGuessedSize);
  }
  for (const Parameter& parameter : program.parameters) {
    if (!parameter.tensor) {
      guess(parameter.scalar, 1);
      const Expr value = substitute(parameter.scalar, guesses_);
      arguments_.emplace_back(value.as_int() ? Argument(*value.as_int()) : Argument(value->real));
      continue;
    }
    std::vector<int64_t> shape = constants(parameter.tensor->shape, guesses_);
    std::vector<int64_t> strides = constants(parameter.tensor->strides, guesses_);
    const bool is_packed = parameter.tensor->type.total_bits() < 8;
    if (is_packed) shape.back() /= 2;
    for (size_t d = 0; is_packed && d + 1 < strides.size(); ++d) strides[d] /= 2;
    arguments_.emplace_back(measure(is_packed ? u8 : parameter.tensor->type, shape, strides));
  }
}

Rehearsal::Tensor Rehearsal::measure(Type type, std::vector<int64_t> shape,
                                     std::vector<int64_t> strides) {
  Tensor tensor{type, std::move(shape), std::move(strides)};
  if (std::ranges::any_of(tensor.shape, [](int64_t extent) { return extent <= 0; })) return tensor;
  tensor.bytes = type.bytes();
  for (size_t d = 0; d < tensor.shape.size(); ++d) {
    const int64_t reach = (tensor.shape[d] - 1) * tensor.strides[d] * type.bytes();
    tensor.start -= std::min<int64_t>(reach, 0);
    tensor.bytes += std::abs(reach);
  }
  return tensor;
}

/// The system gives pages of zeros only as they are touched, so a large tensor costs little.
uint8_t* Rehearsal::zeros(size_t bytes) {
  auto* data = static_cast<uint8_t*>(std::calloc(bytes + kSector, 1));
  if (data == nullptr) throw Error(Loc::unknown(), format("cannot allocate {} bytes", bytes));
  memory_.emplace_back(data, std::free);
  return data + (kSector - reinterpret_cast<uintptr_t>(data) % kSector) % kSector;
}

void* Rehearsal::allocate(int /*parameter*/, Type type, std::span<const int64_t> shape) {
  return zeros(bytes_of(type, shape));
}

Invocation Rehearsal::bind(Arena& arena) {
  memory_.clear();
  std::vector<Argument> fresh;
  for (const auto& argument : arguments_) {
    const auto* tensor = std::get_if<Tensor>(&argument);
    if (tensor == nullptr) {
      fresh.push_back(std::get<Argument>(argument));
      continue;
    }
    uint8_t* data = zeros(tensor->bytes);
    std::ranges::copy(tensor->contents, data);
    fresh.emplace_back(
        TensorView{data + tensor->start, tensor->type, tensor->shape, tensor->strides.data()});
  }
  return signature_.bind(fresh, DeviceId::Host, {.caller = this}, arena);
}

LowerOptions Rehearsal::lower_options(Gpu gpu) {
  Arena arena;
  return {gpu, signature_.flags(signature_.failed_guards(bind(arena)))};
}

void Rehearsal::run(const Program& lowered, Gpu gpu, sim::Survey* survey) {
  Arena arena;
  Invocation call = bind(arena);
  const Symbols& symbols = signature_.symbols();
  tilewright::run(make_plan(lowered, symbols),
                  *sim::make_module(lowered, symbols, {.sm = gpu.sm, .survey = survey}),
                  Device::get({}), call, {.caller = this}, arena);
}

}  // namespace tilewright
