// The Ascend dialect's part of the builder.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>

#include "buffer.h"
#include "lang/ascend/operations.h"

namespace tilewright::python {

void bind_ascend(nb::module_& module) {
  using ascend::Rounding;
  using ascend::Transfer;
  nb::enum_<NpuMemory>(module, "NpuMemory")
      .value("ANY", NpuMemory::Any)
      .value("UB", NpuMemory::Unified)
      .value("L1", NpuMemory::L1)
      .value("L0A", NpuMemory::L0A)
      .value("L0B", NpuMemory::L0B)
      .value("L0C", NpuMemory::L0C);
  nb::enum_<Rounding>(module, "Rounding")
      .value("RINT", Rounding::Even)
      .value("ROUND", Rounding::Away)
      .value("FLOOR", Rounding::Down)
      .value("CEIL", Rounding::Up)
      .value("TRUNC", Rounding::TowardsZero)
      .value("ODD", Rounding::Odd);
  nb::enum_<Transfer>(module, "Transfer")
      .value("STORE", Transfer::Store)
      .value("STORE_AFTER_RELU", Transfer::StoreAfterRelu)
      .value("ADD_ATOMICALLY", Transfer::AddAtomically);

  module.attr("vector_functions") = ascend::function_names();
  nb::borrow<nb::class_<Builder>>(module.attr("Builder"))
      .def("open_npu_kernel", &Builder::open_npu_kernel)
      .def("in_npu_kernel", &Builder::in_npu_kernel)
      .def("open_scope",
           [](Builder& b, bool is_cube, const Loc& loc) {
             b.open_scope(is_cube ? kCubeUnit : kVectorUnits, loc);
           })
      .def("allocate_in", &Builder::allocate_in)
      .def("use_flag",
           [](Builder& b, bool sets, const Expr& flag, const Loc& loc) {
             b.use_flag(sets ? Intrinsic::SetFlag : Intrinsic::WaitFlag, flag, loc);
           })
      .def("npu_apply", ascend::apply)
      .def("npu_cast", ascend::cast)
      .def("npu_arange", ascend::arange)
      .def("npu_copy", ascend::copy)
      .def("npu_reshape", ascend::reshape)
      .def("npu_reduce", ascend::reduce, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg())
      .def("npu_gemm", [](Builder& builder, const Operand& a, const Operand& b, const Operand& c,
                          const ascend::Size& size, bool transpose_a, bool transpose_b,
                          const Expr& clear, const Loc& loc) {
        ascend::gemm(builder, a, b, c, size, {transpose_a, transpose_b, clear}, loc);
      });
}

}  // namespace tilewright::python
