#include "ops/call.h"

#include <fmt/format.h>

#include <algorithm>

#include "ops/recording.h"
#include "runtime/signature.h"
#include "support/check.h"

namespace tilewright::ops {
namespace {

std::string one_of(const std::vector<std::string>& names) {
  if (names.size() == 1) return names[0];
  return format("{} or {}", fmt::join(names.begin(), names.end() - 1, ", "), names.back());
}

int64_t count_rows(const TensorView& tensor) {
  int64_t count = 1;
  for (size_t d = 0; d + 1 < tensor.shape.size(); ++d) count *= tensor.shape[d];
  return count;
}

/// Copies four dimensions with any strides to a dense tensor, or back.
struct GatherRecipe {
  static constexpr int kPerBlock = 1024;
  Type from, to;
  bool goes_back = false;

  Kernel build() const {
    KernelBuilder kernel(goes_back ? "scatter" : "gather");
    const Tensor source = kernel.input("source", from, {kernel.dynamic("span", i64)});
    const Expr count = kernel.dynamic("count", i64);
    const Tensor target = kernel.input("target", to, {count});
    std::vector<std::pair<Expr, Expr>> axes;  // From the innermost.
    while (axes.size() < Strided::kMostDimensions) {
      const Expr extent = kernel.scalar(format("extent_{}", axes.size()), i32);
      axes.emplace_back(extent, kernel.scalar(format("stride_{}", axes.size()), i64));
    }
    for (const Expr& block : grid({cast(i32, ceil_div(count, kPerBlock))}, {.threads = 256})) {
      for (const Expr& i : parallel(kPerBlock)) {
        const Expr position = cast(i64, block) * kPerBlock + i;
        Expr rest = position;
        Expr offset = 0;
        for (const auto& [extent, stride] : axes) {
          offset = offset + trunc_mod(rest, extent) * stride;
          rest = let("rest", trunc_div(rest, extent));
        }
        if (!goes_back) target(position) = source(offset);
        for (Taken _ : when(goes_back && position < count)) {
          if (goes_back) source(offset) = target(position);
        }
      }
    }
    return kernel.finish();
  }
  bool operator==(const GatherRecipe&) const = default;
};

}  // namespace

Shape with_columns(const TensorView& tensor, int64_t columns) {
  Shape shape(tensor.shape.begin(), tensor.shape.end());
  shape.back() = columns;
  return shape;
}

Shape rows_of(const TensorView& tensor) {
  return tensor.shape.size() == 1 ? Shape{1} : Shape(tensor.shape.begin(), tensor.shape.end() - 1);
}

Strided as_matrix(const Array& array) { return *join_rows(array); }

Call::Call(std::string_view name, const TensorView& first, const LaunchOptions& options,
           const Loc& loc, Runs runs)
    : Checker(name, loc),
      device_(first.device),
      options_(options),
      machine_(Machine::of(device_)),
      rehearsal_(runs == Always ? nullptr : Rehearsal::current()) {
  if (machine_.target.device_kind() != device_.kind && !is_rehearsal())
    refuse(format("the tensors are on {}, but TILEWRIGHT_TARGET is {}", device_.str(),
                  machine_.target.str()));
}

void Checker::refuse(std::string_view problem) const {
  throw ArgumentError(loc_, format("{}: {}", name_, problem));
}

size_t Checker::choose(std::string_view name, std::string_view given,
                       const std::vector<std::string_view>& choices) const {
  const auto found = std::ranges::find(choices, given);
  if (found != choices.end()) return found - choices.begin();
  std::vector<std::string> quoted;
  for (const std::string_view choice : choices) quoted.push_back(format("\"{}\"", choice));
  refuse(format("`{}` must be {}, but is \"{}\"", name, one_of(quoted), given));
}

void Checker::expect_type(std::string_view name, Type given, std::span<const Type> types) const {
  if (std::ranges::find(types, given) != types.end()) return;
  std::vector<std::string> names;
  for (const Type type : types) names.push_back(type.name());
  refuse(format("`{}` must be {}, but is {}", name, one_of(names), given.name()));
}

void Checker::expect_shape(std::string_view name, const TensorView& tensor, const Shape& shape,
                           std::string_view reason) const {
  if (std::ranges::equal(tensor.shape, shape)) return;
  refuse(format("`{}` must have shape ({}){}{}, but has ({})", name, fmt::join(shape, ", "),
                reason.empty() ? "" : ", ", reason, fmt::join(tensor.shape, ", ")));
}

void Checker::expect_not_negative(std::string_view name, double value) const {
  if (!(value >= 0)) refuse(format("`{}` must be zero or more, but is {}", name, value));
}

void Checker::expect_within(std::string_view name, int64_t value, int64_t least,
                            int64_t most) const {
  if (value < least || value > most)
    refuse(format("`{}` must be from {} to {}, but is {}", name, least, most, value));
}

void Call::expect_usable(std::string_view name, const TensorView& tensor,
                         std::span<const Type> types) const {
  expect_type(name, tensor.type, types);
  if (tensor.device != device_)
    refuse(
        format("`{}` is on {}, but the call is on {}", name, tensor.device.str(), device_.str()));
  if (tensor.shape.empty() || std::ranges::min(tensor.shape) < 0)
    refuse(format("`{}` must have dimensions, none of them negative", name));
  const int64_t count = count_rows(tensor);
  for (size_t d = 0; tensor.strides != nullptr && d < tensor.shape.size(); ++d) {
    if (tensor.strides[d] < 0 && tensor.shape[d] > 1 && count > 0 && tensor.shape.back() > 0)
      refuse(format("`{}` has negative strides: make it contiguous", name));
  }
  if (std::max(count, tensor.shape.back()) > kLongestSide)
    refuse(format("`{}` has more than {} rows or columns", name, kLongestSide));
  if (is_rehearsal() && count == 0) refuse(format("to be precompiled, `{}` needs a row", name));
}

Strided Call::matrix(std::string_view name, const TensorView& tensor, std::span<const Type> types) {
  expect_usable(name, tensor, types);
  std::optional<Strided> joined = join_rows(tensor);
  if (!joined) return gather_by_parts(tensor);
  const int64_t count = count_rows(tensor);
  if (is_rehearsal() && count == 1 && tensor.strides != nullptr && tensor.shape.size() > 1) {
    // The stride of one row means nothing, except that more rows would have it.
    gather(*joined, workspace(tensor.type, 1, tensor.shape.back()));
    joined->strides[0] = std::max(tensor.strides[tensor.shape.size() - 2], tensor.shape.back());
  }
  // A vector of one element may stand for a strided one with an element for each row.
  if (is_rehearsal() && tensor.shape.size() == 1 && tensor.shape[0] == 1)
    gather(*joined, workspace(tensor.type, 1, 1));
  if (joined->rank == 2) return *joined;
  const Strided dense = workspace(tensor.type, count, tensor.shape.back());
  gather(*joined, dense);
  return dense;
}

Strided Call::gather_by_parts(const TensorView& tensor) {
  const Strided whole = workspace(tensor.type, count_rows(tensor), tensor.shape.back());
  const size_t outer = tensor.shape.size() - Strided::kMostDimensions;
  TensorView part{nullptr, tensor.type, tensor.shape.subspan(outer), tensor.strides + outer,
                  device_};
  const int64_t rows = count_rows(part);
  const auto moved = [&](void* data, int64_t elements) {
    return static_cast<std::byte*>(data) + bytes_of(tensor.type, Shape{elements});
  };
  for (int64_t first = 0; first < whole.rows(); first += rows) {
    int64_t offset = 0;
    int64_t number = first / rows;
    for (size_t d = outer; d-- > 0; number /= tensor.shape[d])
      offset += number % tensor.shape[d] * tensor.strides[d];
    part.data = moved(tensor.data, offset);
    gather(*join_rows(part), dense_matrix(moved(whole.data, first * whole.columns()), tensor.type,
                                          device_, rows, whole.columns()));
  }
  return whole;
}

Strided Call::rows(const Strided& matrix) {
  return matrix.strides[1] == 1 && matrix.strides[0] >= matrix.columns() ? matrix : dense(matrix);
}

Strided Call::dense(const Strided& matrix) {
  if (matrix.is_empty() || matrix.is_dense()) return matrix;
  const Strided copied = workspace(matrix.type, matrix.rows(), matrix.columns());
  gather(matrix, copied);
  return copied;
}

Strided Call::rows(std::string_view name, const TensorView& tensor, std::span<const Type> types) {
  return rows(matrix(name, tensor, types));
}

Strided Call::vector(std::string_view name, const MaybeTensor& tensor, int64_t length) {
  if (!tensor) return {};
  expect_shape(name, *tensor, {length});
  return rows(name, *tensor, kFloats).flat();
}

void* Call::allocate(int position, Type type, std::span<const int64_t> shape,
                     Handle& memory) const {
  if (options_.caller != nullptr) return options_.caller->allocate(position, type, shape);
  memory = Device::get(device_).allocate_scratch(bytes_of(type, shape), options_.stream);
  return memory.get();
}

Array Call::output(Type type, Shape shape) {
  Array array{.type = type, .shape = std::move(shape), .device = device_};
  array.data = allocate(outputs_++, type, array.shape, array.memory);
  if (type.bits == 4) array.type = type.with_lanes(2), array.shape.back() /= 2;
  if (is_rehearsal()) clear(as_matrix(array));
  return array;
}

Strided Call::workspace(Type type, int64_t rows, int64_t columns) {
  Handle memory;
  const std::array bytes{rows * columns * type.bytes()};
  void* data = allocate(Caller::kWorkspace, u8, bytes, memory);
  if (memory) workspaces_.push_back(std::move(memory));
  return dense_matrix(data, type, device_, rows, columns);
}

void Call::gather(const Strided& from, const Strided& to) { move(from, to, false); }
void Call::scatter(const Strided& dense, const Strided& to) { move(to, dense, true); }

void Call::move(const Strided& from, const Strided& to, bool goes_back) {
  if (to.is_empty()) return;
  std::array<int64_t, Strided::kMostDimensions> extents{1, 1, 1, 1};
  std::array<int64_t, Strided::kMostDimensions> strides{};
  Strided source{from.data, from.type, from.device, 1, {1}, {1}};
  for (size_t d = 0; d < from.rank; ++d) {
    extents[d] = from.shape[from.rank - 1 - d];
    strides[d] = from.strides[from.rank - 1 - d];
    source.shape[0] += (extents[d] - 1) * strides[d];
  }
  launch(GatherRecipe{from.type, to.type, goes_back},
         {source, to.flat(), extents[0], strides[0], extents[1], strides[1], extents[2], strides[2],
          extents[3], strides[3]});
}

void Call::clear(const Strided& dense) const {
  const size_t bytes = bytes_of(dense.type, dense.view().shape);
  if (const Recording* recording = Recording::current())
    return recording->trace.clear(dense.data, bytes);
  Device::get(device_).clear(dense.data, bytes, options_.stream);
}

void Call::copy(const Strided& from, const Strided& to) const {
  const size_t bytes = bytes_of(to.type, to.view().shape);
  if (const Recording* recording = Recording::current())
    return recording->trace.copy(to.data, from.data, bytes);
  Device::get(device_).copy(to.data, from.data, bytes, options_.stream);
}

void Call::run(LazyKernel& kernel, std::span<const Operand> operands) {
  if (is_rehearsal()) return rehearsal_->note(kernel, operands);
  Arena arena;
  std::pmr::vector<Argument> arguments(&arena);
  arguments.reserve(operands.size());
  for (const Operand& operand : operands) arguments.push_back(to_argument(operand));
  try {
    const CompiledKernel& code = kernel.get(options_.caller);
    const Recording* recording = Recording::current();
    recording != nullptr ? recording->trace.launch(code, arguments)
                         : code.launch(arguments, options_);
  } catch (CompileError& error) {
    const auto is_tensor = [](const Operand& each) {
      return std::holds_alternative<Strided>(each) && !std::get<Strided>(each).is_absent();
    };
    const TensorView first = std::get<Strided>(*std::ranges::find_if(operands, is_tensor)).view();
    throw std::move(error).note(loc(), format("`{}` needs this kernel for {} of shape ({})", name(),
                                              first.type.name(), fmt::join(first.shape, ", ")));
  }
}

}  // namespace tilewright::ops
