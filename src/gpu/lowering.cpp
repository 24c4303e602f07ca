#include "gpu/lowering.h"

#include "gpu/tma.h"
#include "passes/audit.h"
#include "passes/tile_rewrites.h"

namespace tilewright {
namespace {

bool may_meet(const Region& a, const Region& b) {
  if (a.buffer() != b.buffer()) return storage(a.buffer()) == storage(b.buffer());
  for (size_t axis = 0; axis < a.extents.size() && !a.corner->has_load; ++axis) {
    const auto gap = simplify(b.corner->args[axis] - a.corner->args[axis]).as_int();
    if (gap && (*gap >= constant(a.extents[axis]) || -*gap >= constant(b.extents[axis])))
      return false;
  }
  return true;
}

/// `asked_for` is how many threads a barrier over the program's own has, or 0 for all.
Replacement lower_call(const Call& call, int asked_for, Lowering& lowering, const Loc& loc) {
  switch (call.intrinsic) {
    case Intrinsic::GemmWait: return lower_gemm_wait(call, lowering, loc);
    case Intrinsic::SyncThreads: return Block{make_call(Intrinsic::Barrier, {0, asked_for}, loc)};
    case Intrinsic::BarrierAny:
      return Block{make_call(call.intrinsic, {0, asked_for, call.args[2]}, loc, call.result)};
    case Intrinsic::PinRegisters: {
      const Buffer& held = call.args[0]->buffer;
      if (held->in_memory()) return Block{};
      const Buffer own = held->scope == Scope::Fragment ? lowering.registers(held) : held;
      return Block{make_call(call.intrinsic, {whole(own).corner, own->bytes() / 4}, loc)};
    }
    default: return std::nullopt;
  }
}

}  // namespace

Lowering::Lowering(Launch& kernel, const Context& context, const FragmentLayouts& layouts,
                   bool stage_epilogues)
    : kernel_(kernel), context_(context), layouts_(layouts), stage_epilogues_(stage_epilogues) {
  std::vector<Region> boxes;
  walk(kernel.body, context.top, [&](const Stmt& stmt, const Place& place) {
    if (place.in_parallel) return;
    if (stmt.as<Gemm>() != nullptr) {
      const ThreadRange known = multipliers_.count > 0 ? multipliers_ : place.threads;
      const int begin = std::min(known.begin, place.threads.begin);
      multipliers_ = {begin, std::max(known.end(), place.threads.end()) - begin};
    }
    const Store* store = only_store(stmt);
    const auto box =
        store != nullptr ? as_box(*stmt.as<Parallel>(), store->target, place.facts) : std::nullopt;
    const auto note = [&](const Access& access) {
      const auto meets = [&](const Region& other) { return may_meet(*box, other); };
      if (access.reads || !box || std::ranges::any_of(boxes, meets))
        entangled_.insert(storage(access.buffer()));
      if (place.loops > 0) touched_in_loops_.insert(storage(access.buffer()));
    };
    if (!is_collective(stmt)) return for_each_own_access(stmt, note);
    for (const Access& access : accesses({stmt})) note(access);
    if (box) boxes.push_back(*box);
  });
}

std::set<Buffer> Lowering::stored_once() const {
  std::set<Buffer> found = context_.written;
  std::erase_if(
      found, [&](const Buffer& b) { return !is_stored_apart(b) || touched_in_loops_.contains(b); });
  return found;
}

Buffer Lowering::registers(const Buffer& fragment) {
  if (const auto found = registers_.find(fragment); found != registers_.end()) return found->second;
  const std::vector<Expr> shape{layout(fragment).slots()};
  Buffer local;
  if (!fragment->base) {
    local = make_buffer(fragment->name, fragment->type, Scope::Local, shape, fragment->loc);
  } else {
    local = registers(fragment->base);
    if (local->type != fragment->type)
      local = make_view(local, fragment->name, fragment->type, shape, fragment->loc);
  }
  return registers_[fragment] = local;
}

Expr Lowering::in_registers(const Expr& access) {
  const Layout& of = layout(access->buffer);
  const Expr slot = of.slot_of(of.from_index(indices(access), access->buffer->shape));
  return make_expr(access->op, access->type, {slot}, registers(access->buffer));
}

Block Lowering::in_registers(const Block& block) {
  return rewrite_exprs(block, [&](const Expr& e) {
    return is_access(e) && e->buffer->scope == Scope::Fragment ? in_registers(e) : e;
  });
}

Buffer Lowering::staging(Type type, int width_bytes, const Loc& loc) {
  const int warps = multipliers_.count / kWarpSize;
  Buffer& bytes = staging_[width_bytes];
  if (!bytes) {
    BufferNode node = *make_scratch("staging", u8, Scope::Shared, {warps, 2, 16, width_bytes}, loc);
    node.ordering = Ordering::Protocol;
    node.panels = {width_bytes, 16, width_bytes};
    bytes = std::make_shared<BufferNode>(std::move(node));
  }
  return make_view(bytes, "staging", type, {warps, 2, 16, width_bytes / type.bytes()}, loc);
}

Block in_one_lane(Block body, const Loc& loc) {
  const Expr elected = make_var("elected", boolean);
  return {make_call(Intrinsic::Elect, {}, loc, elected), {If{elected, std::move(body)}, loc}};
}

Block in_one_thread(Block body, const Place& place, const Context& context, const Loc& loc) {
  if (!place.threads.whole(kWarpSize)) return {{If{place.rank() == 0, std::move(body)}, loc}};
  Block elected = in_one_lane(std::move(body), loc);
  if (place.threads.count == kWarpSize) return elected;
  return {{If{context.warp == place.threads.begin / kWarpSize, std::move(elected)}, loc}};
}

void lower_collectives(Launch& kernel, Context& context, const FragmentLayouts& layouts,
                       bool stage_epilogues) {
  Lowering lowering(kernel, context, layouts, stage_epilogues);
  context.stored_once = lowering.stored_once();
  const int asked_for = kernel.threads == context.threads ? 0 : context.threads;
  const auto lower = [&](const Stmt& stmt, const Place& place) -> Replacement {
    const Loc& loc = stmt.loc();
    if (stmt.as<Parallel>() != nullptr) return lower_parallel(stmt, place, lowering);
    if (const auto* gemm = stmt.as<Gemm>()) return lower_gemm(*gemm, place, lowering, loc);
    if (const auto* reduce = stmt.as<Reduce>()) return lower_reduce(*reduce, place, lowering, loc);
    if (const auto* call = stmt.as<Call>()) return lower_call(*call, asked_for, lowering, loc);
    const auto* allocate = stmt.as<Allocate>();
    if (allocate == nullptr || allocate->buffer->scope != Scope::Fragment) return std::nullopt;
    if (!layouts.contains(allocate->buffer)) return Block{};
    return Block{{Allocate{lowering.registers(allocate->buffer)}, loc}};
  };
  const Block body = rewrite(context.audits ? audit_indices(kernel.body, context.top) : kernel.body,
                             context.top, lower);
  kernel.body = lowering.in_registers(body);
  Block prefetches;
  for (int map = 0; map < std::ssize(kernel.tensor_maps); ++map)
    prefetches.push_back(make_call(Intrinsic::PrefetchMap, {map}, kernel.loc));
  kernel.body.insert(kernel.body.begin(), {If{kernel.thread == 0, prefetches}, kernel.loc});
  // Shared memory must outlive the stores that read it.
  const auto stores_by_hand = [](const Stmt& stmt) {
    return is_call(stmt, Intrinsic::TmaStore) && stmt.as<Call>()->by_hand;
  };
  if (lowering.has_staging() || any_stmt(kernel.body, stores_by_hand)) {
    const Stmt drain = make_call(Intrinsic::TmaWaitRead, {0}, kernel.loc);
    const auto* consumers = kernel.body.back().as<Role>();
    if (asked_for == 0 || consumers == nullptr) {
      kernel.body.push_back(drain);
    } else {
      Role role = *consumers;
      role.body.push_back(drain);
      kernel.body.back() = {std::move(role), kernel.loc};
    }
  }
}

}  // namespace tilewright
