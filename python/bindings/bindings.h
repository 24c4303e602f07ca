// The native half of the Python package. `tilewright/_core.pyi` declares what it offers.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "tilewright/type.h"

namespace tilewright::python {

namespace nb = nanobind;

void bind_values(nb::module_& module);
void bind_builder(nb::module_& module);
void bind_ascend(nb::module_& module);
void bind_launcher(nb::module_& module);
void bind_operators(nb::module_& module);

}  // namespace tilewright::python

/// A type crosses the border as its name.
template <>
struct nanobind::detail::type_caster<tilewright::Type> {
  NB_TYPE_CASTER(tilewright::Type, const_name("str"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    std::string_view name;
    if (!try_cast(source, name)) return false;
    const std::optional<tilewright::Type> type = tilewright::Type::parse(name);
    if (type) value = *type;
    return type.has_value();
  }
  static handle from_cpp(tilewright::Type type, rv_policy, cleanup_list*) noexcept {
    return PyUnicode_FromString(type.name().c_str());
  }
};
