#include "ops/export.h"

#include <fmt/format.h>

#include <algorithm>

#include "ops/recording.h"
#include "support/check.h"

namespace tilewright::ops {
namespace {

using exporting::Port;
using exporting::Trace;
using Shape = std::vector<int64_t>;

Shape shape_at(const GrowingTensor& tensor, int64_t rows) {
  Shape shape = tensor.fixed;
  for (size_t d = 0; d < shape.size(); ++d) shape[d] += tensor.per_row[d] * rows;
  return shape;
}

size_t dense_bytes(Type type, const Shape& shape) {
  double elements = 1;
  for (const int64_t extent : shape) elements *= static_cast<double>(extent);
  return elements < 0x1p52 ? bytes_of(type, shape) : SIZE_MAX;
}

/// As the command reads it: `bfloat16[8*m+1,64]`.
std::string describe(const GrowingTensor& tensor) {
  std::vector<std::string> extents;
  for (size_t d = 0; d < tensor.fixed.size(); ++d) {
    const int64_t factor = tensor.per_row[d];
    std::string text = factor == 0 ? "" : (factor == 1 ? "m" : format("{}*m", factor));
    if (factor == 0 || tensor.fixed[d] != 0)
      text += format(fmt::runtime(factor == 0 ? "{}" : "{:+}"), tensor.fixed[d]);
    extents.push_back(text);
  }
  return format("{}[{}]", tensor.type.name(), fmt::join(extents, ","));
}

/// The shapes that a result has had, for the header to tell.
struct Result {
  Type type;
  std::vector<std::pair<int64_t, Shape>> shapes;  ///< By the number of rows.

  std::string describe() const {
    if (shapes.empty()) return "never written";
    const auto& [rows, last] = shapes.back();
    const Shape& before = shapes[std::max<size_t>(shapes.size(), 2) - 2].second;
    GrowingTensor guess{type, last, Shape(last.size())};
    const GrowingTensor at_most = guess;
    for (size_t d = 0; d < std::min(last.size(), before.size()); ++d)
      guess.fixed[d] -= (guess.per_row[d] = last[d] - before[d]) * rows;
    const auto fits = [&](const auto& seen) { return shape_at(guess, seen.first) == seen.second; };
    return std::ranges::all_of(shapes, fits)
               ? ops::describe(guess)
               : format("{} where m is {}", ops::describe(at_most), rows);
  }
};

class Exporter : Caller {
 public:
  Exporter(const Operator& entry, std::span<const Operator::ValueWith<GrowingTensor>> values)
      : entry_(entry),
        values_(values),
        inputs_(static_cast<int>(std::ranges::count_if(values, tensor_in))),
        results_(entry.results),
        trace_(inputs_ + entry.results) {}

  exporting::Bundle record(const ExportOptions& options) && {
    exporting::Bundle bundle{options.name.empty() ? std::string(entry_.name) : options.name};
    exporting::expect_name(bundle.name);
    bundle.target = Target::choose(options.target);
    if (bundle.target.kind == Target::Simulator)
      throw Error(Loc::unknown(), "the simulator is no target for an export: use `cpu` or `cuda`");
    const Recording recording(bundle.target, options.processors, trace_);
    const bool grows = std::ranges::any_of(values_, [](const auto& value) {
      return tensor_in(value) != nullptr && std::ranges::max(tensor_in(value)->per_row) > 0;
    });
    const int64_t refused = try_all({bundle.target.device_kind()}, grows ? options.most_rows : 0);

    add_tensors(bundle);
    if (grows) {
      const std::string gaps = format(", but for {} numbers that the operator refuses", refused);
      bundle.ports.push_back(
          {"m", Port::Size, 0, i64,
           format("from 0 to {}{}", options.most_rows, refused > 0 ? gaps : "")});
    }
    bundle.summary =
        format("The operator `{}`{}. Tensors are dense, start on {} bytes, and lie apart.",
               entry_.name, constants(), exporting::kAlignment);
    bundle.counts_rows = grows;
    std::move(trace_).fill(bundle);
    return bundle;
  }

 private:
  static const GrowingTensor* tensor_in(const Operator::ValueWith<GrowingTensor>& value) {
    return std::get_if<GrowingTensor>(&value);
  }

  /// Gives how many numbers of rows the operator refused.
  int64_t try_all(DeviceId device, int64_t most_rows) {
    int64_t refused = 0;
    bool has_run = false;
    for (rows_ = 0; rows_ <= most_rows; ++rows_) {
      trace_.begin();
      try {
        run(device);
        has_run |= rows_ > 0;
      } catch (const ArgumentError&) {
        if (rows_ == most_rows && !has_run) throw;
        trace_.refuse();
        ++refused;
      }
    }
    return refused;
  }

  void run(DeviceId device) {
    std::deque<Shape> shapes;
    std::vector<Operator::Value> given;
    for (const auto& value : values_) {
      std::visit(
          [&]<class T>(const T& held) {
            if constexpr (std::is_same_v<T, GrowingTensor>) {
              const auto place = static_cast<int>(shapes.size());
              shapes.push_back(shape_at(held, rows_));
              const Shape& shape = shapes.back();
              trace_.set_bytes(place, dense_bytes(held.type, shape));
              given.emplace_back(
                  TensorView{Trace::address_of(place), held.type, shape, nullptr, device});
            } else {
              given.emplace_back(held);
            }
          },
          value);
    }
    entry_.run(given, {.caller = this}, Loc::unknown());
  }

  void* allocate(int position, Type type, std::span<const int64_t> extents) override {
    const Shape shape(extents.begin(), extents.end());
    if (position == kWorkspace) return trace_.take(dense_bytes(type, shape));
    Result& result = results_.at(position);
    TILE_CHECK(result.shapes.empty() || result.shapes.back().first < rows_);
    result.type = type;
    result.shapes.emplace_back(rows_, shape);
    trace_.set_bytes(inputs_ + position, dense_bytes(type, shape));
    return Trace::address_of(inputs_ + position);
  }

  void add_tensors(exporting::Bundle& bundle) const {
    const auto add = [&](std::string name, Type type, std::string note, bool is_written) {
      bundle.ports.push_back({std::move(name), Port::Tensor, static_cast<int>(bundle.ports.size()),
                              type, std::move(note), is_written, exporting::kAlignment});
    };
    for (size_t i = 0; i < values_.size(); ++i) {
      const GrowingTensor* tensor = tensor_in(values_[i]);
      if (tensor == nullptr) continue;
      const Operator::Parameter& parameter = entry_.parameters[i];
      const bool is_updated = parameter.kind == Operator::Parameter::UpdatedTensor;
      add(std::string(parameter.name), tensor->type,
          describe(*tensor) + (is_updated ? ", written" : ""), is_updated);
      bundle.ports.back().is_fixed = std::ranges::max(tensor->per_row) == 0;
    }
    for (int i = 0; const Result& result : results_)
      add(results_.size() == 1 ? "result" : format("result_{}", i++), result.type,
          result.describe(), true);
  }

  /// The arguments that are built into the export.
  std::string constants() const {
    std::string text;
    for (size_t i = 0; i < values_.size(); ++i) {
      std::visit(
          [&]<class T>(const T& held) {
            if constexpr (std::is_same_v<T, Type>) {
              text += format(", {} = {}", entry_.parameters[i].name, held.name());
            } else if constexpr (!std::is_same_v<T, GrowingTensor> && !std::is_empty_v<T>) {
              text += format(", {} = {}", entry_.parameters[i].name, held);
            }
          },
          values_[i]);
    }
    return text;
  }

  const Operator& entry_;
  std::span<const Operator::ValueWith<GrowingTensor>> values_;
  int inputs_;
  std::vector<Result> results_;
  Trace trace_;
  int64_t rows_ = 0;
};

}  // namespace

Exported export_operator(const Operator& entry,
                         std::span<const Operator::ValueWith<GrowingTensor>> values,
                         const std::string& folder, const ExportOptions& options) {
  const exporting::Bundle bundle = Exporter(entry, values).record(options);
  Exported exported{exporting::write_bundle(bundle, folder)};
  for (const Port& port : bundle.ports)
    exported.parameters.push_back(format("{}: {}", port.name, port.note));
  return exported;
}

}  // namespace tilewright::ops
