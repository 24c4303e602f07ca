// Types, expressions, buffers and regions.
#include <nanobind/stl/array.h>

#include "buffer.h"
#include "lang/builder.h"
#include "lang/limits.h"
#include "tilewright/math.h"

namespace tilewright::python {
namespace {

using Unary = Expr (*)(const Expr&);
using Binary = Expr (*)(const Expr&, const Expr&);
using Ternary = Expr (*)(const Expr&, const Expr&, const Expr&);

/// An expression that grows too large is refused at once, at the line that makes it so.
template <class... Operands>
auto limited(Expr (*operation)(Operands...)) {
  return [operation](Operands... operands) {
    Expr result = operation(operands...);
    check_size(result, Loc::unknown());
    return result;
  };
}

template <class Function>
void define(nb::module_& module,
            std::initializer_list<std::pair<const char*, Function>> functions) {
  for (const auto& [name, function] : functions) module.def(name, limited(function));
}

void bind_operations(nb::module_& module) {
  // clang-format off
  define<Unary>(module, {
      // cppcheck-suppress syntaxError ; it cannot parse an operator's name here.
      {"negate", operator-}, {"bit_not", operator~}, {"logical_not", operator!},
      {"abs", abs}, {"popcount", popcount}, {"exp", exp}, {"exp2", exp2}, {"log", log},
      {"log2", log2}, {"log1p", log1p}, {"sqrt", sqrt}, {"rsqrt", rsqrt}, {"sigmoid", sigmoid},
      {"tanh", tanh}, {"sin", sin}, {"cos", cos}, {"erf", erf}, {"floor", floor}, {"ceil", ceil},
      {"trunc", trunc}, {"round", round}, {"is_nan", is_nan}, {"is_inf", is_inf},
      {"is_finite", is_finite}, {"exp10", exp10}, {"log10", log10}, {"tan", tan},
      {"ieee_sqrt", ieee_sqrt}, {"fast_rcp", fast_rcp}, {"count_leading_zeros", count_leading_zeros},
      {"find_first_set", find_first_set}, {"address_of", address_of}});
  define<Binary>(module, {
      {"add", operator+}, {"subtract", operator-}, {"multiply", operator*}, {"divide", operator/},
      {"modulo", operator%}, {"ceil_div", ceil_div}, {"trunc_div", trunc_div},
      {"trunc_mod", trunc_mod}, {"bit_and", operator&}, {"bit_or", operator|},
      {"bit_xor", operator^}, {"shift_left", operator<<}, {"shift_right", operator>>},
      {"equal", operator==}, {"unequal", operator!=}, {"less", operator<},
      {"less_equal", operator<=}, {"logical_and", operator&&}, {"logical_or", operator||},
      {"min", min}, {"max", max}, {"pow", pow}, {"copysign", copysign}, {"fmod", fmod},
      {"ieee_add", ieee_add}, {"ieee_mul", ieee_mul}, {"ieee_div", ieee_div},
      {"multiply_high", multiply_high}});
  // clang-format on
  define<Ternary>(module, {{"select", select},
                           {"clamp", clamp},
                           {"fma", fma},
                           {"permute_bytes", permute_bytes},
                           {"dot_bytes", dot_bytes}});
  module.def("look_up_bytes", look_up_bytes);
  module.def("pack", limited(pack));
  module.def("lane_of", limited(lane_of));
  module.def("substitute", [](const Expr& e, const Expr& var, const Expr& value) {
    return substitute(e, {{var, cast(var.type(), value)}});
  });
  module.def("variable",
             [](std::string name, Type type) { return make_var(std::move(name), type); });
  define<Expr (*)(Type, const Expr&)>(module, {{"cast", cast}, {"reinterpret", reinterpret}});
  define<Expr (*)(Type)>(
      module, {{"infinity", infinity}, {"max_value", max_value}, {"min_value", min_value}});
  module.def("boolean", [](bool value) { return Expr(value); });
  module.def("integer", [](int64_t value) { return Expr(value); });
  module.def("real", [](double value) { return Expr(value); });
  module.def("dynamic_size", dynamic_size);
}

std::optional<double> as_float(const Expr& e) {
  if (e->op != Op::Const || !e.type().is_float()) return std::nullopt;
  return e->real;
}

}  // namespace

void bind_values(nb::module_& module) {
  module.def("describe_type", [](std::string_view name) -> nb::object {
    const std::optional<Type> type = Type::parse(name);
    if (!type) return nb::none();
    return nb::make_tuple(type->name(), int{type->bits}, int{type->lanes});
  });

  nb::enum_<Scope>(module, "Scope")
      .value("GLOBAL", Scope::Global)
      .value("SHARED", Scope::Shared)
      .value("FRAGMENT", Scope::Fragment)
      .value("LOCAL", Scope::Local);

  nb::class_<Expr>(module, "Expr")
      .def_prop_ro("type", &Expr::type)
      .def_prop_ro("is_load", [](const Expr& e) { return e->op == Op::Load; })
      .def_prop_ro("identity", [](const Expr& e) { return reinterpret_cast<uintptr_t>(e.get()); })
      .def("as_int", &Expr::as_int)
      .def("as_float", as_float)
      .def("parts", [](const Expr& e) { return nb::make_tuple(op_name(e->op), e->args); })
      .def("element",
           [](const Expr& e) -> nb::object {
             if (e->op != Op::Load) return nb::none();
             return nb::make_tuple(e->buffer, e->args);
           })
      .def("suggest_name", nb::overload_cast<const Expr&, std::string_view>(suggest_name))
      .def("__str__", &Expr::str);

  nb::class_<BufferHandle>(module, "Buffer")
      .def_prop_ro("name", [](const BufferHandle& b) { return b.buffer->name; })
      .def_prop_ro("type", [](const BufferHandle& b) { return b.buffer->type; })
      .def_prop_ro("scope", [](const BufferHandle& b) { return b.buffer->scope; })
      .def_prop_ro("shape", [](const BufferHandle& b) { return b.buffer->shape; })
      .def_prop_ro("strides", [](const BufferHandle& b) { return b.buffer->strides; })
      .def("suggest_name", nb::overload_cast<const Buffer&, std::string_view>(suggest_name));
  module.def("make_tensor", make_tensor);
  module.def("view", view);

  nb::class_<Region>(module, "Region")
      .def_ro("extents", &Region::extents)
      .def_prop_ro("corner", [](const Region& region) { return load_of(region.corner); });
  nb::class_<Operand>(module, "Operand")
      .def(nb::init<const Buffer&>())
      .def(nb::init<Region>())
      .def(nb::init<const Expr&>());
  nb::class_<Subscript>(module, "Subscript")
      .def(
          "__init__",
          [](Subscript* self, const Expr* low, const Expr* high, bool is_slice) {
            new (self) Subscript{low ? *low : Expr(), high ? *high : Expr(), is_slice};
          },
          nb::arg("low").none(), nb::arg("high").none(), nb::arg("is_slice"));

  bind_operations(module);
}

}  // namespace tilewright::python
