// The module itself, and the errors that everything in it throws.
#include "bindings.h"
#include "tilewright/error.h"

namespace tilewright::python {
namespace {

template <class Kind>
nb::object bind_error(nb::module_& module, const char* name, nb::handle base) {
  nb::object type = nb::exception<Kind>(module, name, base);
  type.attr("__module__") = "tilewright";
  return type;
}

void bind_errors(nb::module_& module) {
  const nb::object error = bind_error<Error>(module, "Error", PyExc_RuntimeError);
  bind_error<CompileError>(module, "CompileError", error);
  bind_error<ArgumentError>(module, "ArgumentError", error);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const CheckError& finding) {
          const nb::object raised = nb::handle(static_cast<PyObject*>(type))(finding.what());
          raised.attr("kind") = finding.kind();
          PyErr_SetObject(static_cast<PyObject*>(type), raised.ptr());
        }
      },
      bind_error<CheckError>(module, "CheckError", error).ptr());

  nb::class_<Loc>(module, "Loc")
      .def(
          "__init__",
          [](Loc* self, std::string_view file, int line, const Loc* caller) {
            new (self) Loc(Loc::in(file, line));
            if (caller != nullptr) self->caller = std::make_shared<const Loc>(*caller);
          },
          nb::arg("file"), nb::arg("line"), nb::arg("caller").none() = nb::none())
      .def("__str__", &Loc::str)
      .def("describe", [](const Loc& loc, std::string_view message) {
        return std::string(Error(loc, message).what());
      });
}

}  // namespace
}  // namespace tilewright::python

NB_MODULE(_core, module) {
  using namespace tilewright::python;
  nb::set_leak_warnings(false);  // Cached kernels rightly live until the interpreter ends.
  bind_errors(module);
  bind_values(module);
  bind_builder(module);
  bind_ascend(module);
  bind_launcher(module);
  bind_operators(module);
}
