#include "runtime/signature.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "support/check.h"
#include "support/formats.h"

namespace tilewright {
namespace {

constexpr size_t kLastGuardBit = 63;
constexpr size_t kAllTensors = SIZE_MAX;

[[noreturn]] void refuse(const Parameter& parameter, std::string_view problem) {
  throw ArgumentError(parameter.loc, format("`{}` {}", parameter.name, problem));
}

std::string_view kind_of(const Argument& argument) {
  constexpr std::string_view kKinds[] = {"nothing", "an output to allocate", "a tensor",
                                         "an integer", "a float"};
  return kKinds[argument.index()];
}

bool fits(Type type, int64_t value) {
  if (type.is_bool()) return value == 0 || value == 1;
  if (type.bits == 64) return true;
  const int64_t count = int64_t{1} << type.bits;
  return type.is_signed_integer() ? value >= -count / 2 && value < count / 2
                                  : value >= 0 && value < count;
}

int64_t scalar_value(const Parameter& parameter, const Argument& argument) {
  const Type type = parameter.scalar.type();
  const auto* integer = std::get_if<int64_t>(&argument);
  const auto* real = std::get_if<double>(&argument);
  if (type.is_float() && (integer != nullptr || real != nullptr)) {
    return static_cast<int64_t>(
        encode(type, real != nullptr ? *real : static_cast<double>(*integer)));
  }
  if (integer == nullptr) {
    refuse(parameter, format("must be a scalar of type {}, but the call gives {}", type.name(),
                             kind_of(argument)));
  }
  if (!fits(type, *integer)) {
    refuse(parameter, format("is {}, which does not fit its type, {}", *integer, type.name()));
  }
  return *integer;
}

/// How many declared elements one given element holds; 0 if the types do not go together.
int packing(Type declared, Type given) {
  if (declared == given || (declared == tf32 && given == f32)) return 1;
  const bool bytes = given == u8 || given == i8;
  if (declared.bits == 4 && declared.lanes <= 2 && (bytes || given == declared.with_lanes(2))) {
    return 2 / declared.lanes;
  }
  return declared == boolean && bytes ? 1 : 0;
}

/// A list of declared sizes, with the values that the call gives them: `(n = 5, 64)`.
std::string describe(const std::vector<Expr>& declared, const std::vector<Formula>& formulas,
                     const SymbolValues& values) {
  std::vector<std::string> parts;
  for (size_t d = 0; d < declared.size(); ++d) {
    const std::string prefix = declared[d].as_int() ? "" : declared[d].str() + " = ";
    parts.push_back(format("{}{}", prefix, formulas[d](values)));
  }
  return format("({})", fmt::join(parts, ", "));
}

}  // namespace

/// A tensor argument, measured in the elements that its parameter declares.
struct Signature::Given {
  const Slot* slot;
  std::pmr::vector<int64_t> shape, strides;
  bool empty = false;

  Given(const Slot& slot, const TensorView& view, Arena& arena, bool any_rank = false)
      : slot(&slot),
        shape(view.shape.begin(), view.shape.end(), &arena),
        strides(shape.size(), &arena) {
    const Parameter& parameter = slot.parameter;
    const Type type = parameter.tensor->type;
    const int per_element = packing(type, view.type);
    if (per_element == 0) {
      refuse(parameter, format("must have type {}, but has {}", type.name(), view.type.name()));
    }
    if (!any_rank || shape.empty()) check_rank();
    shape.back() *= per_element;
    uint64_t dense = 1;
    for (size_t d = shape.size(); d-- > 0; dense *= shape[d]) {
      if (shape[d] < 0) refuse(parameter, format("has the negative extent {}", shape[d]));
      const int scale = d + 1 == shape.size() ? 1 : per_element;
      strides[d] = view.strides == nullptr ? static_cast<int64_t>(dense) : view.strides[d] * scale;
      empty |= shape[d] == 0;
    }
    if (empty) return;
    if (per_element > 1 && strides.back() != 1) {
      if (view.shape.back() > 1) refuse(parameter, "is packed, so its last stride must be 1");
      strides.back() = 1;
    }
    if (view.data == nullptr) refuse(parameter, "has elements, but its address is null");
    if ((reinterpret_cast<uintptr_t>(view.data) & (type.bytes() - 1)) != 0) {
      refuse(parameter, format("is not aligned to its {}-byte elements", type.bytes()));
    }
  }

  void check_rank() const {
    if (shape.size() == slot->shape.size()) return;
    refuse(slot->parameter, format("must have {} dimensions, but its shape is ({})",
                                   slot->shape.size(), fmt::join(shape, ", ")));
  }

  int64_t elements() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  }

  /// Takes on another shape, if that names the same elements in the same order.
  void reshape(std::span<const int64_t> other) {
    int64_t dense = 1;
    for (size_t d = shape.size(); d-- > 0; dense *= shape[d]) {
      if (stride_matters(d) && strides[d] != dense) return;
    }
    if (std::accumulate(other.begin(), other.end(), 1.0, std::multiplies()) !=
        static_cast<double>(dense))
      return;
    shape.assign(other.begin(), other.end());
    strides.resize(shape.size());
    std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1},
                        std::multiplies());
  }

  /// A stride along which there is nowhere to go can be anything.
  bool stride_matters(size_t d) const { return !empty && shape[d] > 1; }
};

Signature::Signature(const Program& program, const std::vector<Guard>& wishes)
    : name_(program.name), takes_any_shape_(program.takes_any_shape), symbols_(program.loc) {
  for (const Parameter& parameter : program.parameters) {
    Slot& slot = slots_.emplace_back(Slot{parameter});
    if (!parameter.tensor) {
      symbols_.add(parameter.scalar);
      slot.symbol = symbols_.slot(parameter.scalar);
      continue;
    }
    for (const Expr& extent : parameter.tensor->shape) symbols_.add(extent);
    for (const Expr& stride : parameter.tensor->strides) symbols_.add(stride);
    slot.shape = to_formulas(parameter.tensor->shape, symbols_);
    slot.strides = to_formulas(parameter.tensor->strides, symbols_);
  }
  for (const Requirement& requirement : program.requirements) {
    checks_.push_back({Formula(requirement.condition, symbols_), requirement});
  }
  for (const Guard& guard : wishes) {
    const auto parameter = std::ranges::find(program.parameters, guard.tensor, &Parameter::tensor);
    TILE_CHECK(!guard.tensor || parameter != program.parameters.end());
    guards_.push_back(
        {guard.wish,
         guard.tensor ? static_cast<size_t>(parameter - program.parameters.begin()) : kAllTensors,
         Formula(guard.condition, symbols_), static_cast<uintptr_t>(guard.alignment_bytes) - 1});
  }
  for (const Launch& kernel : program.kernels) grids_.push_back(to_formulas(kernel.grid, symbols_));
}

Invocation Signature::bind(std::span<const Argument> arguments, DeviceId::Kind kind,
                           const LaunchOptions& options, Arena& arena) const {
  if (arguments.size() != slots_.size()) {
    throw ArgumentError(symbols_.loc(), format("`{}` takes {} arguments, but the call gives {}",
                                               name_, slots_.size(), arguments.size()));
  }
  Invocation call{SymbolValues(symbols_, &arena),
                  std::pmr::vector<void*>(slots_.size(), nullptr, &arena),
                  std::pmr::vector<Blank>(&arena)};
  std::optional<DeviceId> device = options.device;
  std::pmr::vector<Given> given(&arena);
  given.reserve(slots_.size());

  for (size_t i = 0; i < slots_.size(); ++i) {
    const Parameter& parameter = slots_[i].parameter;
    const Argument& argument = arguments[i];
    const auto* view = std::get_if<TensorView>(&argument);
    if (!parameter.tensor && (view == nullptr || !parameter.is_pointer)) {
      call.values[slots_[i].symbol] = scalar_value(parameter, argument);
    } else if (view != nullptr) {
      if (view->device.kind != kind) {
        refuse(parameter, format("is on {}, but this kernel runs on {}", view->device.str(),
                                 kind == DeviceId::Cuda ? "cuda" : "cpu"));
      }
      if (device && view->device != *device) {
        refuse(parameter,
               format("is on {}, but the call is on {}", view->device.str(), device->str()));
      }
      device = view->device;
      if (parameter.is_pointer) {
        call.values[slots_[i].symbol] = reinterpret_cast<intptr_t>(view->data);
        continue;
      }
      given.emplace_back(slots_[i], *view, arena, takes_any_shape_);
      call.tensors[i] = view->data;
    } else if (std::holds_alternative<NewTensor>(argument)) {
      if (options.caller == nullptr)
        refuse(parameter, "is to be allocated, but there is no `Caller`");
    } else if (!std::holds_alternative<Absent>(argument) || parameter.read || parameter.written) {
      refuse(parameter, format("must be a tensor, but the call gives {}", kind_of(argument)));
    }
  }
  call.device = device.value_or(DeviceId{kind});
  if (call.device.kind != kind) {
    throw ArgumentError(symbols_.loc(), format("`{}` cannot run on {}", name_, call.device.str()));
  }

  for (Given& tensor : std::span(given).first(takes_any_shape_ ? given.size() : 0))
    conform(tensor, call.values, arena);
  solve_sizes(given, call.values);
  for (const Given& tensor : given) check_layout(tensor, call.values);
  for (const auto& [condition, source] : checks_) {
    if (condition(call.values) == 0) throw ArgumentError(source.loc, source.message);
  }

  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!std::holds_alternative<NewTensor>(arguments[i])) continue;
    const Slot& slot = slots_[i];
    const Type type = slot.parameter.tensor->type;
    const auto shape = new_shape(slot.parameter.name, slot.shape, call.values, arena);
    call.tensors[i] = options.caller->allocate(static_cast<int>(i), type, shape);
    call.blanks.push_back({call.tensors[i], bytes_of(type, shape), true});
    const Given tensor(slot, {call.tensors[i], type, shape}, arena);
    solve_sizes({&tensor, 1}, call.values);
    check_layout(tensor, call.values);
  }
  return call;
}

/// Extents that earlier parameters have not settled are the tensor's own, from the last that the
/// settled ones leave over. The first of them takes all the elements that are left.
void Signature::conform(Given& tensor, SymbolValues& values, Arena& arena) const {
  const std::vector<Formula>& declared = tensor.slot->shape;
  std::pmr::vector<int64_t> shape(declared.size(), &arena);
  std::pmr::vector<int64_t> left(tensor.shape, &arena);
  const auto take = [&] {
    const int64_t last = left.empty() ? 1 : left.back();
    if (!left.empty()) left.pop_back();
    return last;
  };
  const auto open =
      std::ranges::find_if(declared, [&](const Formula& f) { return !f.is_known(values); });
  double others = 1;
  for (size_t d = declared.size(); d-- > 0;) {
    int64_t own = take();
    shape[d] = declared[d].is_known(values) ? declared[d](values) : own;
    while (shape[d] > 0 && own % shape[d] != 0 && !left.empty()) own *= take();
    if (shape[d] > 0 && own > shape[d]) left.push_back(own / shape[d]);
    if (&declared[d] != std::to_address(open)) others *= static_cast<double>(shape[d]);
  }
  if (open != declared.end() && others > 0)
    shape[open - declared.begin()] =
        static_cast<int64_t>(static_cast<double>(tensor.elements()) / others);
  if (tensor.slot->parameter.tensor->contiguous()) tensor.reshape(shape);
  tensor.check_rank();
  solve_sizes({&tensor, 1}, values);
}

/// Sizes that stand alone as extents come first, so that a mismatch is reported where it is seen.
/// A stride that does not matter is believed only when nothing else gives its symbol.
void Signature::solve_sizes(std::span<const Given> tensors, SymbolValues& values) const {
  const auto assign = [&](const Given& tensor, int symbol, int64_t value) {
    const Expr& var = symbols_[symbol];
    if (value < 0 || !fits(var.type(), value)) {
      refuse(tensor.slot->parameter,
             format("makes `{}` equal to {}, which is not a size of type {}", var->name, value,
                    var.type().name()));
    }
    values[symbol] = value;
  };
  const auto solve = [&](const Given& tensor, const Formula& formula, int64_t actual) {
    const std::optional<int> unknown = formula.linear_unknown(values);
    if (!unknown) return false;
    values[*unknown] = 0;
    const int64_t intercept = formula(values);
    values[*unknown] = 1;
    const int64_t slope = formula(values) - intercept;
    values[*unknown].reset();
    if (slope != 0) assign(tensor, *unknown, (actual - intercept) / slope);
    return slope != 0;
  };
  const auto all_known = [&] {
    for (int symbol = Symbols::kResident + 1; symbol < static_cast<int>(symbols_.size());
         ++symbol) {
      if (!values.has(symbol)) return false;
    }
    return true;
  };

  for (const Given& tensor : tensors) {
    for (size_t d = 0; d < tensor.shape.size(); ++d) {
      const std::optional<int> symbol = tensor.slot->shape[d].as_symbol();
      if (symbol && !values.has(*symbol)) assign(tensor, *symbol, tensor.shape[d]);
    }
  }
  for (const bool last_resort : {false, true}) {
    for (bool progress = true; progress && !all_known();) {
      progress = false;
      for (const Given& tensor : tensors) {
        for (size_t d = 0; d < tensor.shape.size(); ++d) {
          progress |= solve(tensor, tensor.slot->shape[d], tensor.shape[d]);
          const Formula& stride = tensor.slot->strides[d];
          if (tensor.stride_matters(d)) {
            progress |= solve(tensor, stride, tensor.strides[d]);
          } else if (last_resort && !tensor.slot->parameter.tensor->contiguous()) {
            progress |= solve(tensor, stride, std::max<int64_t>(tensor.strides[d], 0));
          }
        }
      }
    }
  }
}

void Signature::check_layout(const Given& tensor, const SymbolValues& values) const {
  const Slot& slot = *tensor.slot;
  const Buffer& declared = slot.parameter.tensor;
  for (size_t d = 0; d < tensor.shape.size(); ++d) {
    if (slot.shape[d](values) == tensor.shape[d] &&
        fits(declared->shape[d].type(), tensor.shape[d]))
      continue;
    refuse(slot.parameter,
           format("must have shape {}, but has ({})", describe(declared->shape, slot.shape, values),
                  fmt::join(tensor.shape, ", ")));
  }
  for (size_t d = 0; d < tensor.shape.size(); ++d) {
    if (!tensor.stride_matters(d) || slot.strides[d](values) == tensor.strides[d]) continue;
    refuse(slot.parameter, format("must {}have strides {}, but has ({})",
                                  declared->contiguous() ? "be contiguous and " : "",
                                  describe(declared->strides, slot.strides, values),
                                  fmt::join(tensor.strides, ", ")));
  }
}

GuardSet Signature::failed_guards(const Invocation& call) const {
  const std::pmr::vector<size_t> crowded = overlapping(call);
  const auto holds = [&](const Assumption& guard) {
    if (guard.parameter == kAllTensors) return crowded.empty();
    if (guard.wish == Guard::Apart) return std::ranges::count(crowded, guard.parameter) == 0;
    const auto address = reinterpret_cast<uintptr_t>(call.tensors[guard.parameter]);
    return (address & guard.low_bits) == 0 && guard.condition(call.values) != 0;
  };
  GuardSet failed = 0;
  for (size_t i = 0; i < guards_.size(); ++i) {
    if (!holds(guards_[i])) failed |= GuardSet{1} << std::min(i, kLastGuardBit);
  }
  return failed;
}

std::pmr::vector<size_t> Signature::overlapping(const Invocation& call) const {
  struct Span {
    size_t parameter;
    intptr_t begin, end;
    bool written;
  };
  std::pmr::vector<Span> spans(call.tensors.get_allocator());
  std::pmr::vector<size_t> found(call.tensors.get_allocator());
  spans.reserve(slots_.size());
  for (size_t i = 0; i < slots_.size(); ++i) {
    const auto& [parameter, symbol, shape, strides] = slots_[i];
    if (call.tensors[i] == nullptr || !(parameter.read || parameter.written)) continue;
    int64_t lowest = 0;
    int64_t highest = 0;
    for (size_t d = 0; d < shape.size(); ++d) {
      const int64_t reach =
          std::max<int64_t>(shape[d](call.values) - 1, 0) * strides[d](call.values);
      (reach < 0 ? lowest : highest) += reach;
    }
    const auto start = reinterpret_cast<intptr_t>(call.tensors[i]);
    const int bits = parameter.tensor->type.total_bits();
    const Span own{i, start + (lowest * bits >> 3), start + ((highest + 1) * bits + 7) / 8,
                   parameter.written};
    for (const Span& other : spans) {
      if ((own.written || other.written) && own.begin < other.end && other.begin < own.end)
        found.insert(found.end(), {i, other.parameter});
    }
    spans.push_back(own);
  }
  return found;
}

std::vector<bool> Signature::flags(GuardSet failed) const {
  std::vector<bool> flags(guards_.size());
  for (size_t i = 0; i < flags.size(); ++i)
    flags[i] = (failed >> std::min(i, kLastGuardBit) & 1) != 0;
  return flags;
}

bool Signature::launches_nothing(const Invocation& call) const {
  return std::ranges::all_of(grids_, [&](const std::vector<Formula>& grid) {
    return std::ranges::any_of(grid,
                               [&](const Formula& extent) { return extent(call.values) <= 0; });
  });
}

std::pmr::vector<int64_t> new_shape(std::string_view name, const std::vector<Formula>& shape,
                                    const SymbolValues& values, Arena& arena) {
  std::pmr::vector<int64_t> extents(shape.size(), &arena);
  double elements = 1;
  for (size_t d = 0; d < shape.size(); ++d) {
    extents[d] = shape[d](values);
    elements *= static_cast<double>(std::max<int64_t>(extents[d], 1));
  }
  if (std::ranges::min(extents) >= 0 && elements < 0x1p52) return extents;
  throw ArgumentError(
      values.symbols().loc(),
      format("with these arguments, `{}` would have shape ({})", name, fmt::join(extents, ", ")));
}

size_t bytes_of(Type type, std::span<const int64_t> shape) {
  size_t bits = type.total_bits();
  for (const int64_t extent : shape) bits *= extent;
  return (bits + 7) / 8;
}

}  // namespace tilewright
