// What belongs to a launch as a whole: its clusters, its mbarriers, its annotations, and barriers
// over its grid.
#include <algorithm>
#include <utility>
#include "ir/walk.h"
#include "lang/ascend/rules.h"
#include "lang/builder.h"
#include "lang/rules.h"
#include "support/check.h"

namespace tilewright {
namespace {

constexpr int kLargestCluster = 16;
constexpr int64_t kMostArrivals = (1 << 20) - 1;

Block pad(const Block& body, const std::map<Buffer, Expr>& paddings) {
  return rewrite_exprs(body, [&](const Expr& e) {
    const auto padding = e->op == Op::Load ? paddings.find(e->buffer) : paddings.end();
    if (padding == paddings.end()) return e;
    Expr inside = true;
    for (int d = 0; d < e->buffer->rank(); ++d)
      inside = inside && e->args[d] >= 0 && e->args[d] < e->buffer->shape[d];
    return fold(Op::Select, e.type(), {inside, e, padding->second});
  });
}

}  // namespace

void Builder::close_kernel(Block body) {
  Launch& k = program_.kernels.back();
  if (k.is_npu) {
    check_npu_statements(barrier_setup_);
    check_npu_statements(body);
    check_units(body);
  }
  if (!barrier_setup_.empty()) {
    barrier_setup_.push_back(make_call(Intrinsic::FenceBarrierInit, {}, k.loc));
    k.body.emplace_back(If{k.thread == 0, std::exchange(barrier_setup_, {})}, k.loc);
    k.body.push_back(make_call(Intrinsic::SyncThreads, {}, k.loc));
    if (k.cluster_size() > 1) {
      // The fence has released the barriers, and there is nothing else to release.
      append(k.body, {make_call(Intrinsic::ClusterArrive, {1}, k.loc),
                      make_call(Intrinsic::ClusterWait, {}, k.loc)});
    }
  }
  append(k.body, paddings_.empty() ? body : pad(body, paddings_));
  paddings_.clear();
  grid_arrivals_ = nullptr;
}

void Builder::set_min_blocks(int blocks, const Loc& loc) {
  Launch& k = kernel("a number of resident blocks", loc);
  k.min_blocks = std::clamp(blocks, 0, std::min(2048 / k.threads, 32));
}

void Builder::set_cluster(std::vector<int> extents, const Loc& loc) {
  Launch& k = kernel("a cluster", loc);
  int64_t size = extents.size() <= 3 ? 1 : 0;
  for (const int extent : extents) size *= std::clamp(extent, 0, 1 << 10);
  if (size < 1 || size > kLargestCluster) {
    throw CompileError(
        loc, format("a cluster has up to three extents and 1 to {} blocks", kLargestCluster));
  }
  extents.resize(3, 1);
  for (int d = 0; d < 3; ++d) {
    k.cluster[d] = extents[d];
    const Expr extent = block_extent(d, loc);
    const Expr divides = simplify(extent % extents[d] == 0);
    std::string message = format("the grid's extent {} is no multiple of the cluster's, {}",
                                 extent.str(), extents[d]);
    if (is_const(divides, 0)) throw CompileError(loc, message);
    if (!is_const(divides, 1)) program_.requirements.push_back({divides, std::move(message), loc});
  }
}

Expr Builder::rank_in_cluster(const Loc& loc) const {
  return kernel("a block's rank", loc).rank_in_cluster();
}

int Builder::cluster_size(const Loc& loc) const { return kernel("a cluster", loc).cluster_size(); }

Buffer Builder::allocate_by_hand(std::string name, Type type, std::vector<Expr> shape,
                                 const Loc& loc) {
  check_collective("a tile that the program orders", loc);
  count_statement(loc);
  for (Expr& extent : shape) extent = resolve(as_index("a shape", extent, loc));
  BufferNode node = *make_buffer(std::move(name), type, Scope::Shared, tile_shape(shape, loc), loc);
  node.ordering = Ordering::Protocol;
  Buffer tile = std::make_shared<BufferNode>(std::move(node));
  define(tile);
  return tile;
}

Buffer Builder::allocate_barriers(std::string name, const std::vector<int64_t>& arrivals,
                                  const Loc& loc) {
  check_collective("an mbarrier", loc);
  Buffer barriers = allocate_by_hand(std::move(name), u64, {std::ssize(arrivals)}, loc);
  for (int64_t i = 0; i < std::ssize(arrivals); ++i) {
    count_statement(loc);
    if (arrivals[i] < 1 || arrivals[i] > kMostArrivals) {
      throw CompileError(
          loc, format("an mbarrier expects 1 to {} arrivals, not {}", kMostArrivals, arrivals[i]));
    }
    barrier_setup_.push_back(
        make_call(Intrinsic::BarrierInit, {make_address(barriers, {i}), arrivals[i]}, loc));
  }
  return barriers;
}

void Builder::annotate(Annotation annotation, const Loc& loc) {
  Launch& k = kernel("a layout", loc);
  const Buffer buffer = annotation.buffer;
  if (buffer->scope != (annotation.threads ? Scope::Fragment : Scope::Shared)) return;
  if (annotation.threads) check_thread_map(*annotation.threads, buffer->shape, loc);
  annotation.buffer = storage(buffer);
  std::erase_if(k.annotations, [&](const Annotation& a) { return a.buffer == storage(buffer); });
  k.annotations.push_back(std::move(annotation));
}

void Builder::place_iterations(std::shared_ptr<const ThreadMap> threads, const Loc& loc) {
  std::optional<Stmt>& shell = frames_.back().shell;
  TILE_CHECK(shell && shell->as<Parallel>() != nullptr);
  Parallel loop = *shell->as<Parallel>();
  check_thread_map(*threads, loop.extents, loc);
  loop.given = std::move(threads);
  shell = Stmt(std::move(loop), shell->loc());
}

void Builder::set_padding(const Buffer& tensor, const Expr& value, const Loc& loc) {
  kernel("a padding value", loc);
  if (tensor->scope != Scope::Global || value->op != Op::Const) {
    throw CompileError(loc, format("only a global tensor is padded, and with a constant; not `{}` "
                                   "with `{}`",
                                   tensor->name, value.str()));
  }
  paddings_[tensor] = cast(tensor->type, value);
}

/// One thread of each block adds to a counter, and spins until that is a multiple of the blocks.
void Builder::sync_grid(const Loc& loc) {
  sync_threads(loc);
  Launch& k = program_.kernels.back();
  k.cooperative = true;
  if (!grid_arrivals_) grid_arrivals_ = add_workspace("grid_arrivals", i32, {1}, true, loc);
  const Expr count = make_load(grid_arrivals_, {0});
  const Expr blocks = product(k.grid);

  open_if(k.thread == 0, loc);
  const Expr before = atomic(Intrinsic::AtomicAdd, count, 1, MemoryOrder::Release, loc);
  const Expr goal = bind("goal", (before / blocks + 1) * blocks, loc);
  open_while(true, loc);
  open_if(atomic(Intrinsic::AtomicOr, count, 0, MemoryOrder::Acquire, loc) >= goal, loc);
  jump(true, loc);
  close();
  close();
  close();
  sync_threads(loc);
}

}  // namespace tilewright
