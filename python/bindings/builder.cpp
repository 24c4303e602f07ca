// The builder, method for method, and the program that it makes.
#include "lang/builder.h"

#include "buffer.h"
#include "ir/print.h"

namespace tilewright::python {
namespace {

void bind_enums(nb::module_& module) {
  nb::enum_<LoopKind>(module, "LoopKind")
      .value("SERIAL", LoopKind::Serial)
      .value("UNROLLED", LoopKind::Unrolled)
      .value("VECTORIZED", LoopKind::Vectorized)
      .value("PIPELINED", LoopKind::Pipelined);
  nb::enum_<Reduction>(module, "Reduction")
      .value("SUM", Reduction::Sum)
      .value("MAX", Reduction::Max)
      .value("MIN", Reduction::Min)
      .value("ABSSUM", Reduction::AbsSum)
      .value("ABSMAX", Reduction::AbsMax);
  nb::enum_<MemoryOrder>(module, "MemoryOrder")
      .value("RELAXED", MemoryOrder::Relaxed)
      .value("ACQUIRE", MemoryOrder::Acquire)
      .value("RELEASE", MemoryOrder::Release)
      .value("ACQ_REL", MemoryOrder::AcquireRelease)
      .value("SEQ_CST", MemoryOrder::Sequential);
  nb::enum_<Intrinsic>(module, "Intrinsic")
      .value("ATOMIC_ADD", Intrinsic::AtomicAdd)
      .value("ATOMIC_MAX", Intrinsic::AtomicMax)
      .value("ATOMIC_MIN", Intrinsic::AtomicMin)
      .value("SHUFFLE_INDEX", Intrinsic::ShuffleIndex)
      .value("SHUFFLE_XOR", Intrinsic::ShuffleXor)
      .value("SHUFFLE_UP", Intrinsic::ShuffleUp)
      .value("SHUFFLE_DOWN", Intrinsic::ShuffleDown);
}

void gemm(Builder& builder, const Operand& a, const Operand& b, const Operand& c, bool transpose_a,
          bool transpose_b, const Expr& clear, int policy, const Loc& loc) {
  builder.gemm(a, b, c, {transpose_a, transpose_b, clear, static_cast<WarpPolicy>(policy)}, loc);
}

void reduce(Builder& builder, Reduction kind, const Operand& source, const Operand& result,
            int axis, bool clear, bool propagate_nan, const Loc& loc) {
  builder.reduce(kind, source, result, {axis, clear, propagate_nan}, loc);
}

/// `order` lists the parameters as calls give them, each by its place among the declarations.
Program finish(Builder& builder, const std::vector<size_t>& order) {
  Program program = builder.finish();
  const std::vector<Parameter> declared = std::exchange(program.parameters, {});
  for (const size_t position : order) program.parameters.push_back(declared.at(position));
  return program;
}

Program configured(Program program, const std::vector<size_t>& outputs, const Options& options) {
  for (const size_t position : outputs) program.parameters.at(position).output = true;
  program.options = options;
  return program;
}

}  // namespace

void bind_builder(nb::module_& module) {
  bind_enums(module);

  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("fast_math", &Options::fast_math)
      .def_rw("implicit_barriers", &Options::implicit_barriers)
      .def_rw("warp_specialize", &Options::warp_specialize)
      .def_rw("tma", &Options::tma)
      .def_rw("wgmma", &Options::wgmma);

  nb::class_<Program>(module, "Program")
      .def_ro("name", &Program::name)
      .def_ro("loc", &Program::loc)
      .def("configured", configured)
      .def("__str__", nb::overload_cast<const Program&>(print));

  nb::class_<Builder>(module, "Builder")
      .def(nb::init<std::string, const Loc&>())
      .def("add_tensor", &Builder::add_tensor)
      .def("add_scalar", &Builder::add_scalar)
      .def("add_workspace", &Builder::add_workspace)
      .def("open_kernel", &Builder::open_kernel)
      .def("open_loop", &Builder::open_loop)
      .def("open_parallel", &Builder::open_parallel)
      .def("open_persistent", &Builder::open_persistent)
      .def("open_while", &Builder::open_while)
      .def("open_if", &Builder::open_if)
      .def("open_else", &Builder::open_else)
      .def("close", &Builder::close)
      .def("in_kernel", &Builder::in_kernel)
      .def("thread_index", &Builder::thread_index)
      .def("linear_thread_index", &Builder::linear_thread_index)
      .def("block_index", &Builder::block_index)
      .def("thread_extent", &Builder::thread_extent)
      .def("block_extent", &Builder::block_extent)
      .def("set_panel", &Builder::set_panel)
      .def("allocate", &Builder::allocate)
      .def("bind", &Builder::bind)
      .def("element", &Builder::element)
      .def("region", &Builder::region)
      .def("store", &Builder::store)
      .def("jump", &Builder::jump)
      .def("copy", &Builder::copy)
      .def("fill", &Builder::fill)
      .def("transpose", &Builder::transpose)
      .def("gemm", gemm)
      .def("reduce", reduce)
      .def("atomic", &Builder::atomic)
      .def("atomic_tile", &Builder::atomic_tile)
      .def("atomic_fill", &Builder::atomic_fill)
      .def("shuffle", &Builder::shuffle)
      .def("warp_reduce", &Builder::warp_reduce)
      .def("sync_threads", nb::overload_cast<const Loc&>(&Builder::sync_threads))
      .def("sync_some",
           nb::overload_cast<const Expr&, const Expr&, const Loc&>(&Builder::sync_threads))
      .def("sync_warp", &Builder::sync_warp)
      .def("exit_thread", &Builder::exit_thread)
      .def("assume", &Builder::assume)
      .def("require", &Builder::require)
      .def("print", &Builder::print)
      .def("finish", finish);
}

}  // namespace tilewright::python
