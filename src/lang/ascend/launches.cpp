// The builder's units, memories and flags.
#include <algorithm>

#include "lang/builder.h"
#include "lang/rules.h"
#include "support/check.h"

namespace tilewright {

std::vector<Expr> Builder::open_npu_kernel(std::vector<Expr> grid, const Loc& loc) {
  if (grid.size() > 1) {
    throw CompileError(
        loc, format("the grid of a launch with `is_npu` has one dimension, not {}", grid.size()))
        .hint("multiply the extents, and divide the block's index");
  }
  const Expr block = open_kernel(std::move(grid), {kVectorUnits.end()}, loc).front();
  Launch& k = program_.kernels.back();
  k.is_npu = program_.takes_any_shape = true;
  k.thread->name = "unit";
  return {block, max(k.thread - kVectorUnits.begin, 0)};
}

bool Builder::in_scope() const {
  return std::ranges::any_of(
      frames_, [](const Frame& f) { return f.shell && f.shell->as<Role>() != nullptr; });
}

void Builder::open_scope(ThreadRange units, const Loc& loc) {
  if (!in_npu_kernel()) {
    throw CompileError(loc, "a scope must be inside a launch for an NPU")
        .hint("open it as `T.Kernel(blocks, is_npu=True) as (cid, vid)`");
  }
  if (in_scope() || in_parallel())
    throw CompileError(
        loc, format("a scope cannot be inside {}", in_scope() ? "another" : "a parallel loop"));
  open({Role{units}, loc});
}

Buffer Builder::allocate_in(NpuMemory memory, Type type, std::vector<Expr> shape, const Loc& loc) {
  Buffer buffer = allocate("", type, memory == NpuMemory::L0C ? Scope::Fragment : Scope::Shared,
                           std::move(shape), loc);
  std::const_pointer_cast<BufferNode>(buffer)->npu_memory = memory;
  return buffer;
}

void Builder::use_flag(Intrinsic kind, const Expr& flag, const Loc& loc) {
  if (!in_scope() || in_parallel()) {
    throw CompileError(loc, "a flag must be set or awaited in a scope, and outside parallel loops")
        .hint(R"(flags pass between `T.Scope("Cube")` and `T.Scope("Vector")`)");
  }
  const Expr number = resolve(settle(as_index("a flag", flag, loc), loc));
  const Expr exists = number >= 0 && number < kFlags;
  if (is_const(exists, 0))
    throw CompileError(loc, format("flags are numbered from 0 to {}, so there is no flag {}",
                                   kFlags - 1, number.str()));
  require(exists, format("flags are numbered from 0 to {}", kFlags - 1), loc);
  emit(make_call(kind, {cast(i32, number)}, loc));
}

}  // namespace tilewright
