#include "expr/tabulate.h"
#include "gpu/lowering.h"
#include "gpu/tma.h"
#include "passes/audit.h"
#include "passes/ownership.h"
#include "support/check.h"

namespace tilewright {
namespace {

constexpr int64_t kLongestVector = 32;
constexpr int64_t kMostUnrolledSteps = 48;
constexpr int64_t kMostDealt = int64_t{1} << 24;

bool writes_registers(const Block& body) {
  return std::ranges::any_of(effects(body).writes,
                             [](const Buffer& b) { return b->scope == Scope::Fragment; });
}

/// All replicas keep their registers up to date, but only the first is seen from outside.
Block once_among_replicas(const Block& body, const Expr& is_first) {
  return rewrite(body, [&](const Stmt& stmt) -> Replacement {
    const auto* store = stmt.as<Store>();
    if (store != nullptr ? !store->target->buffer->in_memory() : !is_call(stmt, Intrinsic::Print))
      return std::nullopt;
    return Block{{If{is_first, {stmt}}, stmt.loc()}};
  });
}

/// A register's number may seem to depend on the thread, which is the first axis of `grid`, only
/// because of padding. That would put the whole array in memory.
Block fix_register_numbers(const Block& body, const Expr& is_real, const std::vector<Axis>& grid) {
  const Axis& thread = grid[0];
  return rewrite_exprs(body, [&](const Expr& e) {
    if (!is_access(e) || e->buffer->in_memory() || e->args.size() != 1 ||
        !uses(e->args[0], thread.var)) {
      return e;
    }
    const Expr in_first = substitute(e->args[0], {{thread.var, thread.first}});
    const std::optional<Table> agrees = tabulate(!is_real || e->args[0] == in_first, grid);
    const bool is_fixed = agrees && std::ranges::find(*agrees, 0) == agrees->end();
    return is_fixed ? with_args(e, {in_first}) : e;
  });
}

/// Threads take turns along the flat index. This needs no constant extent.
Block run_strided(const Parallel& loop, const Grain& grain, const Place& place, const Loc& loc) {
  int64_t vector = grain.axis + 1 == std::ssize(loop.vars) ? std::max<int64_t>(grain.vector, 1) : 1;
  while (!place.facts.proves_multiple(loop.extents.back(), vector)) vector /= 2;
  std::vector<Expr> extents = loop.extents;
  extents.back() = extents.back() / vector;
  Expr total = make_int(i64, 1);
  for (const Expr& extent : extents) total = total * max(extent, 0);
  total = place.facts.simplify(total);
  if (place.facts.bounds(total).high < INT32_MAX - kMaxThreads || extents.size() == 1)
    total = cast(extents[0].type(), total);

  const Expr step = make_var("step", total.type());
  const Expr lane = make_var("lane");
  const Expr position = step * place.threads.count + place.rank();
  std::vector<Expr> index = unflatten(position, extents);
  index.back() = index.back() * vector + lane;
  std::vector<Binding> bindings;
  for (size_t i = 0; i < index.size(); ++i) bindings.push_back({loop.vars[i], index[i]});
  const Stmt lanes(For{lane, vector, substitute(loop.body, bindings), LoopKind::Vectorized}, loc);
  const Stmt live(If{position < total, {lanes}}, loc);
  return {{For{step, (total + (place.threads.count - 1)) / place.threads.count, {live}}, loc}};
}

Block run_dealt(const Parallel& loop, const Grain& grain, const Place& place, Lowering& lowering,
                const Loc& loc) {
  const auto size = product(loop.extents).as_int();
  if (!loop.layout && loop.completion == Completion::OwnGroup)
    return run_strided(loop, grain, place, loc);
  if (!loop.layout && (!size || *size <= 0 || *size > kMostDealt)) {
    lowering.context().choose(loc, Form::StridedLoop);
    return run_strided(loop, grain, place, loc);
  }
  Layout layout;
  if (loop.layout) {
    layout = *loop.layout;
  } else {
    std::vector<int64_t> extents;
    for (const Expr& extent : loop.extents) extents.push_back(constant(extent));
    layout = deal_layout(extents, place.threads.count, std::max<int64_t>(grain.vector, 1),
                         grain.axis, false);
    std::erase_if(layout.threads, [](const Digit& digit) { return digit.axis == Digit::kReplica; });
  }
  Expr takes_part = place.rank() < layout.thread_count();
  Parallel work = loop;
  if (layout.replicas() > 1 && writes_registers(loop.body)) {
    lowering.context().choose(loc, Form::ReplicatedLoop);
    work.body = once_among_replicas(loop.body, layout.is_first_replica(place.rank()));
  } else {
    takes_part = takes_part && layout.is_first_replica(place.rank());
  }
  return {{If{takes_part, run_slots(work, layout, 0, layout.slots(), place, lowering, loc)}, loc}};
}

/// Each thread audits the iterations that it is about to run.
Block run_audit(Parallel loop, const Grain& grain, const Place& place, Lowering& lowering,
                const Loc& loc) {
  const int number = lowering.next_loop_number();
  loop.body = audit_loop(loop, number, place.facts);
  if (loop.body.empty()) return {};
  Block block = run_dealt(loop, grain, place, lowering, loc);
  const int warps = (place.threads.end() - 1) / kWarpSize - place.threads.begin / kWarpSize + 1;
  block.push_back(make_call(Intrinsic::EndClaims, {number, warps}, loc));
  return block;
}

/// One thread stores a shared tile, and waits until the tile may change again.
Block store_by_tma(const TmaCopy& copy, const Place& place, Lowering& lowering, const Loc& loc) {
  Block issue = copy.issue({}, lowering.tensor_maps(), loc);
  issue.push_back(make_call(Intrinsic::TmaCommit, {}, loc));
  issue.push_back(
      make_call(place.loops > 0 ? Intrinsic::TmaWait : Intrinsic::TmaWaitRead, {0}, loc));
  return {{If{place.rank() < kWarpSize, in_one_lane(std::move(issue), loc)}, loc}};
}

Stmt run_by_threads(const Parallel& loop, const Place& place, Lowering& lowering, const Loc& loc) {
  const Context& context = lowering.context();
  remark_on_plain_races(loop, context);
  const Grain grain = grain_of(loop);
  Block share = context.audits ? run_audit(loop, grain, place, lowering, loc) : Block{};
  append(share, run_dealt(loop, grain, place, lowering, loc));
  const bool async =
      loop.completion == Completion::CopyGroup || loop.completion == Completion::OwnGroup;
  return {Share{std::move(share), async}, loc};
}

/// Every block in a multicast expects all the bytes.
Block load_by_hand(const Parallel& loop, const TmaCopy& copy, Lowering& lowering, const Loc& loc) {
  Block block{make_call(Intrinsic::BarrierAddBytes, {loop.barrier, copy.bytes}, loc)};
  const Block alone = copy.issue(loop.barrier, lowering.tensor_maps(), loc);
  if (!loop.multicast.defined() || lowering.kernel().cluster_size() == 1) {
    append(block, alone);
    return block;
  }
  const Expr own = 1 << lowering.kernel().rank_in_cluster();
  const Block together =
      copy.issue(loop.barrier, lowering.tensor_maps(), loc, Multicast{loop.multicast, own});
  block.emplace_back(If{(loop.multicast & own) != 0, together, alone}, loc);
  return block;
}

/// A TMA copy that the program waits for by itself. If threads must do it, they finish together, so
/// that any of them may speak for the rest.
Block copy_by_hand(const Stmt& stmt, const Place& place, Lowering& lowering) {
  const Parallel& loop = *stmt.as<Parallel>();
  const Loc& loc = stmt.loc();
  const Context& context = lowering.context();
  const bool loads = loop.completion == Completion::OwnBarrier;
  const Stmt commit = make_call(Intrinsic::TmaCommit, {}, loc);
  if (const std::optional<TmaCopy> copy = as_tma_copy(stmt, context, place.facts)) {
    Block issue = loads ? load_by_hand(loop, *copy, lowering, loc)
                        : copy->issue({}, lowering.tensor_maps(), loc);
    if (!loads) issue.push_back(commit);
    return {{Share{in_one_thread(std::move(issue), place, context, loc)}, loc}};
  }

  if (context.gpu.is_hopper()) {
    context.remark(
        loc,
        "threads do this copy, and wait for it: TMA needs one type on both sides, rows "
        "that start on 16 bytes, and for a load a tensor that the kernel does not write");
  }
  const ThreadRange role = place.threads;
  if (!role.whole(kWarpSize) && role.count < context.threads &&
      role.begin / kWarpSize != (role.end() - 1) / kWarpSize) {
    throw CompileError(
        loc, format("threads {} to {} must do this copy together, but are not whole warps",
                    role.begin, role.end() - 1));
  }
  const Stmt sync = make_call(Intrinsic::SyncRole, {}, loc);
  Block block{sync, run_by_threads(loop, place, lowering, loc), sync};
  if (!loads && context.gpu.is_hopper()) block.push_back(commit);
  return block;
}

}  // namespace

Block run_slots(const Parallel& loop, const Layout& layout, const Expr& first, int64_t count,
                const Place& place, Lowering& lowering, const Loc& loc) {
  if (auto moves = move_matrices(loop, layout, first, count, place, lowering, loc)) return *moves;
  // A thread may visit its slots in any order, and memory likes the neighbours together.
  if (count == layout.slots() && layout.shape.size() == loop.vars.size() && !loop.given) {
    const Layout by_runs = layout.with_runs_along(grain_of(loop).axis);
    if (by_runs.vector_length() > layout.vector_length())
      return run_slots(loop, by_runs, first, count, place, lowering, loc);
  }
  const int64_t vector = std::min(layout.vector_length(), kLongestVector);
  const Expr step = make_var("step");
  const Expr lane = make_var("lane");
  const Iteration iteration =
      iteration_at(loop, layout, place.rank(), first + step * vector + lane);
  Block work = substitute(lowering.in_registers(loop.body), iteration.bindings);
  if (loop.layout && layout.is_padded()) {
    const std::vector<Axis> grid{{place.thread, layout.thread_count(), place.threads.begin},
                                 {step, count / vector},
                                 {lane, vector}};
    work = fix_register_numbers(work, iteration.is_real, grid);
  }
  const Block body{{If{iteration.is_real, std::move(work)}, loc}};
  const Stmt lanes(For{lane, vector, body, LoopKind::Vectorized}, loc);
  const bool unrolls = loop.layout || count / vector <= kMostUnrolledSteps;
  return {
      {For{step, count / vector, {lanes}, unrolls ? LoopKind::Unrolled : LoopKind::Serial}, loc}};
}

Block lower_parallel(const Stmt& stmt, const Place& place, Lowering& lowering) {
  const Parallel& loop = *stmt.as<Parallel>();
  const Loc& loc = stmt.loc();
  const Context& context = lowering.context();
  if (loop.completion == Completion::Barrier) {
    const std::optional<TmaCopy> copy = as_tma_copy(stmt, context, place.facts);
    TILE_CHECK(copy.has_value());
    return {{Share{copy->issue(loop.barrier, lowering.tensor_maps(), loc)}, loc}};
  }
  if (auto staged = store_by_warps(stmt, place, lowering)) return *staged;
  if (loop.completion > Completion::OwnGroup) return copy_by_hand(stmt, place, lowering);
  if (place.threads.whole(kWarpSize) && context.options.implicit_barriers) {
    const std::optional<TmaCopy> copy = as_tma_copy(stmt, context, place.facts);
    // For a small tile, the fence and the wait cost more than the threads' own stores.
    if (copy && copy->stores && copy->bytes >= int64_t{64} * place.threads.count &&
        lowering.is_stored_apart(copy->map.tensor) &&
        storage(copy->shared->buffer)->ordering != Ordering::Protocol) {
      return {{Share{store_by_tma(*copy, place, lowering, loc)}, loc}};
    }
  }
  return {run_by_threads(loop, place, lowering, loc)};
}

}  // namespace tilewright
