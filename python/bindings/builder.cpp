// The builder, method for method, and the program that it makes.
#include "lang/builder.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include "buffer.h"
#include "ir/print.h"
#include "lang/ring.h"
#include "layout/layout.h"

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
      .value("ABSMAX", Reduction::AbsMax)
      .value("BITAND", Reduction::BitAnd)
      .value("BITOR", Reduction::BitOr)
      .value("BITXOR", Reduction::BitXor);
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
      .value("SHUFFLE_DOWN", Intrinsic::ShuffleDown)
      .value("ATOMIC_OR", Intrinsic::AtomicOr)
      .value("ATOMIC_SWAP", Intrinsic::AtomicSwap)
      .value("BARRIER_SIGNAL", Intrinsic::BarrierSignal)
      .value("BARRIER_ANY", Intrinsic::BarrierAny)
      .value("BALLOT", Intrinsic::Ballot)
      .value("MATCH", Intrinsic::Match)
      .value("BARRIER_ARRIVE", Intrinsic::BarrierArrive)
      .value("BARRIER_EXPECT", Intrinsic::BarrierExpect)
      .value("BARRIER_WAIT", Intrinsic::BarrierWait)
      .value("BARRIER_ADD_BYTES", Intrinsic::BarrierAddBytes)
      .value("BARRIER_TEST", Intrinsic::BarrierTest)
      .value("FENCE_PROXY", Intrinsic::FenceProxy)
      .value("COPY_COMMIT", Intrinsic::CopyCommit)
      .value("COPY_WAIT", Intrinsic::CopyWait)
      .value("COPY_ARRIVE", Intrinsic::CopyArrive)
      .value("GEMM_WAIT", Intrinsic::GemmWait)
      .value("GROW_REGISTERS", Intrinsic::GrowRegisters)
      .value("SHRINK_REGISTERS", Intrinsic::ShrinkRegisters)
      .value("REMOTE_ARRIVE", Intrinsic::RemoteArrive)
      .value("REMOTE_LOAD", Intrinsic::RemoteLoad)
      .value("REMOTE_STORE", Intrinsic::RemoteStore)
      .value("REMOTE_SEND", Intrinsic::RemoteSend)
      .value("CLUSTER_ARRIVE", Intrinsic::ClusterArrive)
      .value("CLUSTER_WAIT", Intrinsic::ClusterWait)
      .value("AWAIT_PREVIOUS", Intrinsic::AwaitPrevious)
      .value("ALLOW_NEXT", Intrinsic::AllowNext)
      .value("REREAD_THREAD", Intrinsic::RereadThread)
      .value("TMA_COMMIT", Intrinsic::TmaCommit)
      .value("TMA_WAIT_READ", Intrinsic::TmaWaitRead)
      .value("TMA_WAIT", Intrinsic::TmaWait)
      .value("LOAD_MATRIX", Intrinsic::LoadMatrix)
      .value("STORE_MATRIX", Intrinsic::StoreMatrix)
      .value("WGMMA_FENCE", Intrinsic::WgmmaFence)
      .value("WGMMA_COMMIT", Intrinsic::WgmmaCommit);
  nb::enum_<Completion>(module, "Completion")
      .value("IN_ORDER", Completion::InOrder)
      .value("OWN_GROUP", Completion::OwnGroup)
      .value("OWN_BARRIER", Completion::OwnBarrier)
      .value("STORE_GROUP", Completion::StoreGroup);
  nb::enum_<Eviction>(module, "Eviction")
      .value("EVICT_NORMAL", Eviction::Normal)
      .value("EVICT_FIRST", Eviction::First)
      .value("EVICT_LAST", Eviction::Last);
}

void gemm(Builder& builder, const Operand& a, const Operand& b, const Operand& c, bool transpose_a,
          bool transpose_b, const Expr& clear, int policy, bool async, const Loc& loc) {
  builder.gemm(a, b, c, {transpose_a, transpose_b, clear, static_cast<WarpPolicy>(policy), async},
               loc);
}

/// Python's `None` is an undefined expression.
using MaybeExpr = std::optional<Expr>;

MaybeExpr if_defined(Expr e) { return e.defined() ? MaybeExpr(std::move(e)) : std::nullopt; }

struct ThreadMapHandle {
  std::shared_ptr<const ThreadMap> map;
};

void bind_expert_operations(nb::module_& module, nb::class_<Builder>& builder) {
  nb::class_<ThreadMapHandle>(module, "ThreadMap")
      .def("__init__", [](ThreadMapHandle* self, const std::vector<Expr>& shape, int64_t replicas,
                          const std::vector<Expr>& index, const Expr& replica, const Expr& thread,
                          const MaybeExpr& slot, const Loc& loc) {
        new (self) ThreadMapHandle{
            map_threads(shape, replicas, index, replica, thread, slot.value_or(Expr()), loc)};
      });

  nb::class_<CopyFlags>(module, "CopyFlags")
      .def(nb::init<>())
      .def_rw("allow_tma", &CopyFlags::allow_tma)
      .def_rw("completion", &CopyFlags::completion)
      .def_rw("barrier", &CopyFlags::barrier)
      .def_rw("multicast", &CopyFlags::multicast)
      .def_rw("eviction", &CopyFlags::eviction)
      .def("place", [](CopyFlags& flags, const ThreadMapHandle& by) { flags.threads = by.map; });

  nb::class_<RingBarriers>(module, "Ring")
      .def_static("allocate", RingBarriers::allocate)
      .def("barrier", &RingBarriers::barrier)
      .def("acquire", &RingBarriers::acquire)
      .def("wait", &RingBarriers::wait)
      .def("is_ready", &RingBarriers::is_ready)
      .def("commit", &RingBarriers::commit)
      .def("release",
           [](const RingBarriers& ring, Builder& b, const Expr& turn, const MaybeExpr& rank,
              const Loc& loc) { ring.release(b, turn, rank.value_or(Expr()), loc); });

  builder.def("add_foreign_source", &Builder::add_foreign_source)
      .def("add_pointer", &Builder::add_pointer)
      .def("set_min_blocks", &Builder::set_min_blocks)
      .def("set_cluster", &Builder::set_cluster)
      .def("rank_in_cluster", &Builder::rank_in_cluster)
      .def("allocate_reducer", &Builder::allocate_reducer)
      .def("allocate_barriers", &Builder::allocate_barriers)
      .def("tensor_at", &Builder::tensor_at)
      .def("set_padding", &Builder::set_padding)
      .def("copy_as", &Builder::copy_as)
      .def("prefetch", &Builder::prefetch)
      .def("finalize", &Builder::finalize)
      .def("update_reducer", &Builder::update_reducer)
      .def("start_reducer",
           [](Builder& b, const Buffer& reducer, const MaybeExpr& start, const Loc& loc) {
             b.start_reducer(reducer, start.value_or(Expr()), loc);
           })
      .def("scan", &Builder::scan)
      .def("sync_grid", &Builder::sync_grid)
      .def("copy_async", &Builder::copy_async)
      .def("mma", &Builder::mma)
      .def("pin", &Builder::pin)
      .def("place_iterations", [](Builder& b, const ThreadMapHandle& by,
                                  const Loc& loc) { b.place_iterations(by.map, loc); })
      .def("place_elements",
           [](Builder& b, const Buffer& buffer, const ThreadMapHandle& by, const Loc& loc) {
             b.annotate({buffer, by.map}, loc);
           })
      .def("swizzle",
           [](Builder& b, const Buffer& buffer, int bytes, const Loc& loc) {
             b.annotate({buffer, nullptr, bytes}, loc);
           })
      .def("copy_to_block",
           [](Builder& b, const Operand& from, const Operand& to, const Expr& rank,
              const MaybeExpr& barrier,
              const Loc& loc) { b.copy_to_block(from, to, rank, barrier.value_or(Expr()), loc); })
      .def("instruct",
           [](Builder& b, Intrinsic intrinsic, std::vector<Expr> operands, const Loc& loc) {
             return if_defined(b.instruct(intrinsic, std::move(operands), loc));
           })
      .def("call_foreign",
           [](Builder& b, std::string name, const std::vector<std::pair<Expr, bool>>& given,
              std::optional<Type> result, const Loc& loc) {
             std::vector<ForeignArgument> arguments;
             for (const auto& [value, read_only] : given) arguments.push_back({value, read_only});
             return if_defined(b.call_foreign(std::move(name), arguments, result, loc));
           });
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

struct Settings : Options {
  std::string prelude;  ///< Foreign source that comes before the program's own.
  bool takes_any_shape = false;
};

Program configured(Program program, const std::vector<size_t>& outputs, const Settings& options) {
  program.foreign_source.insert(0, options.prelude);
  for (Parameter& parameter : program.parameters) parameter.output = false;
  for (const size_t position : outputs) program.parameters.at(position).output = true;
  program.options = options;
  program.takes_any_shape |= options.takes_any_shape;
  return program;
}

}  // namespace

void bind_builder(nb::module_& module) {
  bind_enums(module);

  nb::class_<Settings>(module, "Options")
      .def(nb::init<>())
      .def_rw("prelude", &Settings::prelude)
      .def_rw("takes_any_shape", &Settings::takes_any_shape)
      .def_rw("fast_math", &Options::fast_math)
      .def_rw("implicit_barriers", &Options::implicit_barriers)
      .def_rw("warp_specialize", &Options::warp_specialize)
      .def_rw("tma", &Options::tma)
      .def_rw("wgmma", &Options::wgmma);

  nb::class_<Program>(module, "Program")
      .def_ro("name", &Program::name)
      .def_ro("loc", &Program::loc)
      .def_prop_ro("written",
                   [](const Program& program) {
                     std::vector<bool> flags;
                     for (const Parameter& one : program.parameters) flags.push_back(one.written);
                     return flags;
                   })
      .def("configured", configured)
      .def("__str__", nb::overload_cast<const Program&>(print));

  nb::class_<Builder> builder(module, "Builder");
  bind_expert_operations(module, builder);
  builder.def(nb::init<std::string, const Loc&>())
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
      .def("resolve", &Builder::resolve)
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
