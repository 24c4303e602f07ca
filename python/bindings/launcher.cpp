// Compiling, and the native half of a kernel object: a warm call runs no Python code.
#include <algorithm>
#include <memory_resource>

#include "call.h"
#include "driver/mutants.h"
#include "driver/target.h"
#include "support/check.h"
#include "tilewright/compile.h"
#include "unlocked.h"

namespace tilewright::python {
namespace {

/// The base of `JITKernel`, whose `_compile_for` supplies the code for each kind of device.
class Launcher {
 public:
  Launcher(Program program, std::vector<int> outputs)
      : program_(std::move(program)), outputs_(std::move(outputs)) {}

  static nb::object call(nb::pointer_and_handle<Launcher> self, const nb::args& given) {
    return self.p->launch(self.h, given);
  }

  [[noreturn]] void refuse_keywords(const nb::args&, const nb::kwargs&) const {
    throw ArgumentError(program_.loc, format("`{}` takes its arguments ({}) by position only",
                                             program_.name, input_names()));
  }

  nb::tuple explain(const CompiledKernel& code, const nb::args& given) const {
    Call call(program_.parameters);
    const Arguments arguments = given.empty() ? Arguments() : import(given, call);
    Explanation explanation;
    call.run_blocking([&] { explanation = code.explain(arguments); });
    return nb::make_tuple(nb::bytes(explanation.text.data(), explanation.text.size()),
                          nb::bytes(explanation.html.data(), explanation.html.size()));
  }

  nb::list mutants(const std::string& target, const nb::args& given) const {
    Call call(program_.parameters);
    nb::list all;
    for (const Mutant& mutant :
         try_mutants(program_, Target::choose(target).gpu, import(given, call)))
      all.append(nb::make_tuple(mutant.loc.line, mutant.removed, mutant.finding));
    return all;
  }

 private:
  using Arguments = std::pmr::vector<Argument>;

  Arguments import(const nb::args& given, Call& call,
                   std::pmr::memory_resource* memory = std::pmr::get_default_resource()) const {
    const std::vector<Parameter>& parameters = program_.parameters;
    if (given.size() + outputs_.size() != parameters.size()) refuse_count(given.size());
    Arguments arguments(memory);
    arguments.reserve(parameters.size());
    auto next = given.begin();
    for (const Parameter& parameter : parameters) {
      arguments.push_back(parameter.output ? NewTensor{} : call.import(parameter, *next++));
    }
    return arguments;
  }

  nb::object launch(nb::handle self, const nb::args& given) {
    std::array<std::byte, 32 * sizeof(Argument)> room;
    std::pmr::monotonic_buffer_resource stack(room.data(), room.size());
    Call call(program_.parameters);
    const Arguments arguments = import(given, call, &stack);

    if (!call.device()) call.set_device(default_device(self));
    const CompiledKernel& code = compiled_for(self, call.device()->kind);
    code.launch(arguments, {call.stream(), &call, call.device()});

    if (outputs_.empty()) return nb::none();
    if (outputs_.size() == 1) return call.output(outputs_[0]);
    nb::list results;
    for (const int position : outputs_) results.append(call.output(position));
    return results;
  }

  const CompiledKernel& compiled_for(nb::handle self, DeviceId::Kind kind) {
    if (!compiled_[kind]) {
      auto code = nb::cast<CompiledKernel>(self.attr("_compile_for")(kind == DeviceId::Cuda));
      if (!compiled_[kind]) compiled_[kind] = std::move(code);  // Another thread may have won.
    }
    return *compiled_[kind];
  }

  static DeviceId default_device(nb::handle self) {
    const int gpu = nb::cast<int>(self.attr("_default_gpu")());
    return gpu < 0 ? DeviceId{} : DeviceId{DeviceId::Cuda, gpu};
  }

  std::string input_names() const {
    std::string names;
    for (const Parameter& parameter : program_.parameters) {
      if (!parameter.output) names += (names.empty() ? "" : ", ") + parameter.name;
    }
    return names;
  }

  [[noreturn]] void refuse_count(size_t given) const {
    throw ArgumentError(program_.loc,
                        format("`{}` takes {} arguments ({}), but was given {}", program_.name,
                               program_.parameters.size() - outputs_.size(), input_names(), given));
  }

  Program program_;
  std::vector<int> outputs_;
  std::array<std::optional<CompiledKernel>, 2> compiled_;
};

CompiledKernel compile_program(const Program& program, std::string target,
                               std::vector<std::string> library_folders) {
  const Unlocked unlocked;
  return compile(program, {std::move(target), std::move(library_folders)});
}

std::vector<std::string> remarks(const CompileReport& report) {
  std::vector<std::string> lines;
  for (const Remark& remark : report.remarks) lines.push_back(remark.str());
  return lines;
}

/// torch.compile follows a `__call__` that is written in Python, while CPython calls a type's slot.
/// So a class may have the first, and this in the second.
PyObject* native_call = nullptr;

PyObject* call_slot(PyObject* self, PyObject* args, PyObject* kwargs) {
  Arena arena;
  std::pmr::vector<PyObject*> all(PyTuple_GET_SIZE(args) + 1, self, &arena);
  std::copy_n(PySequence_Fast_ITEMS(args), all.size() - 1, all.begin() + 1);
  return PyObject_VectorcallDict(native_call, all.data(), all.size(), kwargs);
}

}  // namespace

void bind_launcher(nb::module_& module) {
  nb::class_<CompileReport>(module, "Report")
      .def_ro("target", &CompileReport::target)
      .def_ro("source", &CompileReport::source)
      .def_prop_ro(
          "binary",
          [](const CompileReport& r) { return nb::bytes(r.binary.data(), r.binary.size()); })
      .def_prop_ro("remarks", remarks)
      .def_ro("registers", &CompileReport::registers)
      .def_ro("shared_bytes", &CompileReport::shared_bytes)
      .def_ro("cached", &CompileReport::cached)
      .def_ro("lowering_ms", &CompileReport::lowering_ms)
      .def_ro("backend_ms", &CompileReport::backend_ms);

  nb::class_<CompiledKernel>(module, "Code")
      .def_prop_ro("report", &CompiledKernel::report)
      .def("export", &CompiledKernel::export_to, nb::call_guard<Unlocked>());
  module.def("compile", compile_program);

  nb::class_<Launcher>(module, "Launcher")
      .def(nb::init<Program, std::vector<int>>())
      .def("_explain", &Launcher::explain)
      .def("_mutants", &Launcher::mutants)
      .def("__call__", &Launcher::call)
      .def("__call__", &Launcher::refuse_keywords);

  module.def("gpu_count", Device::cuda_count);
  module.def("describe_gpu", [](int index) {
    const DeviceProperties properties = Device::get({DeviceId::Cuda, index}).properties();
    return nb::make_tuple(properties.compute_capability, properties.processors);
  });

  native_call = nb::object(module.attr("Launcher").attr("__call__")).release().ptr();
  module.def("call_natively", [](const nb::type_object& type) {
    reinterpret_cast<PyTypeObject*>(type.ptr())->tp_call = call_slot;
  });
}

}  // namespace tilewright::python
