// The operator library, as its table describes it.
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>

#include "call.h"
#include "ops/gguf/panels.h"
#include "ops/library.h"
#include "ops/product/schedule.h"
#include "ops/quantize/quantize.h"
#include "ops/table.h"
#include "runtime/formula.h"
#include "support/check.h"
#include "support/integers.h"
#include "unlocked.h"

namespace tilewright::python {
namespace {

using ops::Operator;
using Kind = Operator::Parameter::Kind;

/// An operator that Python can call. Its errors have no line, which `tilewright.ops` adds.
class BoundOperator {
 public:
  explicit BoundOperator(const Operator& entry)
      : entry_(&entry), results_(entry.results, {"a result"}) {
    for (const auto& parameter : entry.parameters)
      names_.push_back(
          {.name = std::string(parameter.name), .written = parameter.kind == Kind::UpdatedTensor});
  }

  int results() const { return entry_->results; }

  nb::list parameters() const {
    constexpr std::array kKinds{"tensor", "updated", "int", "float", "bool", "str", "dtype"};
    nb::list all;
    for (const auto& [name, kind, is_optional] : entry_->parameters)
      all.append(nb::make_tuple(name, kKinds.at(kind), is_optional));
    return all;
  }

  nb::object run(const nb::args& given) const {
    TILE_CHECK(given.size() == names_.size());
    Arena arena;
    std::pmr::vector<Operator::Value> values(&arena);
    values.reserve(given.size());
    Call call(results_);
    for (const nb::handle object : given) {
      const size_t i = values.size();
      values.push_back(
          import <TensorView>(i, object, [&] { return call.import_tensor(names_[i], object); }));
    }
    entry_->run(values, {call.stream(), &call, call.device()}, Loc::unknown());

    if (entry_->results <= 1) return entry_->results == 1 ? call.output(0) : nb::none();
    nb::list outputs;
    for (int i = 0; i < entry_->results; ++i) outputs.append(call.output(i));
    return nb::tuple(outputs);
  }

  /// The type and the shape of each result. A tensor is given as its own.
  nb::list layouts(const nb::args& given) const {
    TILE_CHECK(given.size() == names_.size());
    std::vector<Operator::ValueWith<ops::Matrix>> values;
    for (const nb::handle object : given) {
      values.push_back(import <ops::Matrix>(values.size(), object, [&] {
        return ops::Matrix{nb::cast<Type>(object[0]), nb::cast<std::vector<int64_t>>(object[1])};
      }));
    }
    nb::list all;
    for (const ops::Outcome& result : entry_->reference(values).outcomes)
      all.append(nb::make_tuple(result.type, result.shape));
    return all;
  }

 private:
  template <class Tensor, class ImportTensor>
  Operator::ValueWith<Tensor> import(size_t position, nb::handle object,
                                     ImportTensor tensor) const {
    const Operator::Parameter& parameter = entry_->parameters[position];
    if (parameter.is_optional && object.is_none()) return {};
    const auto as = [&](auto value, nb::handle from,
                        std::string_view what) -> Operator::ValueWith<Tensor> {
      if (nb::try_cast(from, value)) return value;
      throw ArgumentError(Loc::unknown(), format("{}: `{}` must be {}, but is {}", entry_->name,
                                                 parameter.name, what, nb::repr(object).c_str()));
    };
    switch (parameter.kind) {
      case Kind::Integer: return as(int64_t{}, object, "an integer");
      case Kind::Real: return as(double{}, object, "a number");
      case Kind::Flag: return as(bool{}, object, "True or False");
      case Kind::Word: return as(std::string_view(), object, "a string");
      case Kind::ElementType: return as(Type(), object, "a dtype");
      default: return tensor();
    }
  }

  const Operator* entry_;
  std::vector<Parameter> names_, results_;
};

std::vector<std::string> precompile(const std::function<void()>& calls) {
  std::vector<std::string> lines;
  const Unlocked unlocked;
  for (const Remark& remark : ops::precompile(calls)) lines.push_back(remark.str());
  return lines;
}

/// The type and the length of a row, for the codes and then for the scales.
nb::tuple quantized_layout(int64_t columns, std::string_view format, std::optional<int64_t> group,
                           std::string_view scale) {
  const ops::Scheme scheme = ops::request_for(columns, format, {group, scale}).scheme;
  const int lanes = 8 / scheme.code.bits;
  return nb::make_tuple(scheme.code.with_lanes(lanes), columns / lanes, scheme.scale,
                        pieces(columns, scheme.group));
}

int64_t columns_in_blocks(std::string_view format, int64_t row_bytes) {
  const ops::Checker call("prepare_weight", Loc::unknown());
  const ops::BlockFormat* blocks = ops::block_format(call, format);
  return blocks != nullptr ? ops::columns_in(call, *blocks, row_bytes) : 0;
}

void force_schedule(const std::optional<std::array<int, 9>>& numbers) {
  if (!numbers) return ops::force_schedule({});
  const auto [rows, columns, split, residents, tall, wide, clusters, lead, rows_at_once] = *numbers;
  const ops::Tiling tiling{rows, columns, split, residents, tall, wide};
  ops::force_schedule(ops::Schedule{tiling, clusters, lead, rows_at_once});
}

}  // namespace

void bind_operators(nb::module_& module) {
  nb::class_<BoundOperator>(module, "Operator")
      .def_prop_ro("parameters", &BoundOperator::parameters)
      .def_prop_ro("results", &BoundOperator::results)
      .def("layouts", &BoundOperator::layouts)
      .def("__call__", &BoundOperator::run);
  const nb::dict table;
  for (const Operator& entry : ops::operators()) table[nb::cast(entry.name)] = BoundOperator(entry);
  module.attr("operators") = table;
  module.def("set_library_folders", ops::set_library_folders);
  module.def("quantized_layout", quantized_layout, nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg());
  module.def("columns_in_blocks", columns_in_blocks);
  module.def("precompile", precompile);
  module.def("forbid_compiling", forbid_compiling);
  module.def("force_schedule", force_schedule, nb::arg().none());
}

}  // namespace tilewright::python
