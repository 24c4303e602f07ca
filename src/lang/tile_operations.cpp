// The builder's tile operations. All but gemm and reduction become parallel loops at once.
#include <algorithm>

#include "expr/text.h"
#include "ir/walk.h"
#include "lang/builder.h"
#include "lang/nest.h"
#include "lang/rules.h"
#include "support/check.h"

namespace tilewright {
namespace {

int distance_from_registers(const Buffer& buffer) {
  if (!buffer->in_memory()) return 0;
  return buffer->scope == Scope::Shared ? 1 : 2;
}

std::vector<Expr> spread_extents(const Region& region) {
  std::vector<Expr> extents;
  for (const int axis : region.axes()) extents.push_back(region.extents[axis]);
  return extents;
}

/// A point takes the other operand's extents, aligned at the last dimension.
Region widen(const Operand& operand, const Operand& other, const Loc& loc) {
  if (!operand.is_point()) return {operand.corner, operand.extents};
  const size_t rank = operand.buffer()->shape.size();
  std::vector<Expr> extents = other.extents;
  while (extents.size() > rank) {
    const auto unit = std::ranges::find_if(extents, [](const Expr& e) { return is_const(e, 1); });
    if (unit == extents.end()) {
      throw CompileError(
          loc, format("a point of `{}` has {} dimensions, too few for the extents {} of `{}`",
                      operand.buffer()->name, rank, to_text(other.extents), other.buffer()->name));
    }
    extents.erase(unit);
  }
  extents.insert(extents.begin(), rank - extents.size(), 1);
  return {operand.corner, std::move(extents)};
}

Expr tile_bound(const Region& region, int axis) {
  return region.buffer()->scope == Scope::Global ? Expr() : region.buffer()->shape[axis];
}

void check_extents(std::string_view what, const Region& from, const Region& to, bool by_source,
                   const Loc& loc) {
  const std::vector<Expr> source = spread_extents(from);
  const std::vector<Expr> target = spread_extents(to);
  bool fits = source.size() == target.size();
  for (size_t i = 0; fits && i < source.size(); ++i) {
    const int64_t excess = simplify(source[i] - target[i]).as_int().value_or(0);
    fits = from.is_whole() && to.is_whole() ? excess == 0 : by_source || excess <= 0;
  }
  if (fits) return;
  throw CompileError(loc, format("{}: the extents {} of `{}` do not match the extents {} of `{}`",
                                 what, to_text(from.extents), from.buffer()->name,
                                 to_text(to.extents), to.buffer()->name))
      .note(from.buffer()->loc, format("`{}` is declared here", from.buffer()->name))
      .note(to.buffer()->loc, format("`{}` is declared here", to.buffer()->name));
}

void check_scopes(Completion completion, const Buffer& from, const Buffer& to, const Loc& loc) {
  const bool loads = from->scope == Scope::Global && to->scope == Scope::Shared;
  const bool stores = to->scope == Scope::Global &&
                      (from->scope == Scope::Shared || from->scope == Scope::Fragment);
  if (completion == Completion::InOrder || (completion == Completion::StoreGroup ? stores : loads))
    return;
  throw CompileError(loc,
                     format("this asynchronous copy cannot go from {} `{}` to {} `{}`",
                            scope_name(from->scope), from->name, scope_name(to->scope), to->name))
      .hint("it loads a shared tile from global memory; TMA also stores tiles and fragments");
}

void check_gemm(const Gemm& gemm, const Loc& loc) {
  const auto extent = [](const Region& r, bool second) {
    return constant(r.extents[r.axes(2)[second ? 1 : 0]]);
  };
  const auto mismatch = [&](const Region& x, std::string_view xs, int64_t nx, const Region& y,
                            std::string_view ys, int64_t ny) {
    if (nx == ny) return;
    throw CompileError(loc, format("gemm: `{}` has {} {} but `{}` has {} {}", x.buffer()->name, nx,
                                   xs, y.buffer()->name, ny, ys))
        .note(y.buffer()->loc, format("`{}` is allocated here", y.buffer()->name))
        .hint(
            "A is M x K and B is K x N; set the transpose flag of an operand stored the other way");
  };
  const auto side = [](bool second) { return second ? "columns" : "rows"; };
  const bool ta = gemm.transpose_a;
  const bool tb = gemm.transpose_b;
  mismatch(gemm.a, side(!ta), gemm.k(), gemm.b, side(tb), extent(gemm.b, tb));
  mismatch(gemm.a, side(ta), extent(gemm.a, ta), gemm.c, "rows", gemm.m());
  mismatch(gemm.b, side(!tb), extent(gemm.b, !tb), gemm.c, "columns", gemm.n());
  const Buffer& c = gemm.c.buffer();
  if (c->scope != Scope::Fragment) {
    throw CompileError(loc, format("gemm: the accumulator `{}` must be a fragment, not a {} buffer",
                                   c->name, scope_name(c->scope)));
  }
  for (const Region* operand : {&gemm.a, &gemm.b}) {
    const Buffer& buffer = operand->buffer();
    if (buffer->scope == Scope::Local) {
      throw CompileError(loc, format("gemm: `{}` is local to one thread", buffer->name))
          .hint("operands are fragments or shared buffers");
    }
    if (buffer->type.is_float() && !c->type.is_float()) {
      throw CompileError(loc, format("gemm: `{}` is {}, which cannot be summed in the {} of `{}`",
                                     buffer->name, buffer->type.name(), c->type.name(), c->name));
    }
  }
}

}  // namespace

Region Builder::settled(Region region, const Loc& loc) {
  std::vector<Expr> corner = region.corner->args;
  for (Expr& index : corner) index = settle(index, loc);
  for (Expr& extent : region.extents) extent = settle(extent, loc);
  region.corner = make_address(region.buffer(), std::move(corner));
  check_visible(region.corner, loc);
  return region;
}

void Builder::emit_nest(const std::vector<Expr>& vars, const std::vector<Expr>& extents, Stmt body,
                        bool per_thread, bool allow_tma) {
  const Loc loc = body.loc();
  for (const Expr& var : vars) visible_[var.get()] = true;
  kept_.push_back(std::make_shared<std::vector<Expr>>(vars));
  if (per_thread) {
    Block nest{std::move(body)};
    for (size_t i = vars.size(); i-- > 0;) {
      const LoopKind kind = i + 1 == vars.size() ? LoopKind::Vectorized : LoopKind::Unrolled;
      nest = {{For{vars[i], extents[i], std::move(nest), kind}, loc}};
    }
    emit(nest.front());
  } else {
    emit({Parallel{.vars = vars,
                   .extents = extents,
                   .body = {std::move(body)},
                   .allow_tma = allow_tma,
                   .is_tile_operation = true},
          loc});
  }
}

void Builder::pair_up(std::string_view what, const Operand& from, const Operand& to, bool allow_tma,
                      ElementWise action, const Loc& loc) {
  kernel(what, loc);
  const Region source = settled(widen(from, to, loc), loc);
  const Region target = settled(widen(to, from, loc), loc);
  const bool by_source =
      distance_from_registers(from.buffer()) <= distance_from_registers(to.buffer());
  check_extents(what, source, target, by_source || from.is_point() || to.is_point(), loc);
  const std::vector<int> source_axes = source.axes();
  const std::vector<int> target_axes = target.axes();
  Nest nest;
  for (size_t i = 0; i < source_axes.size(); ++i) {
    const Region& leader = by_source ? source : target;
    const int axis = by_source ? source_axes[i] : target_axes[i];
    nest.add(leader.extents[axis], tile_bound(leader, axis));
  }
  const bool per_thread = (from.is_point() && to.is_point()) ||
                          from.buffer()->scope == Scope::Local ||
                          to.buffer()->scope == Scope::Local;
  if (nest.vars.empty() && !per_thread) nest.add(1, {});
  const Expr read = source.at(source_axes, nest.vars);
  const Expr written = target.at(target_axes, nest.vars);
  const Expr value = fold(Op::Select, from.buffer()->type,
                          {nest.facts.simplify(inside(read, source_axes)), load_of(read),
                           make_zero(from.buffer()->type)});
  emit_nest(nest.vars, nest.extents,
            nest.guarded(inside(written, target_axes), action(written, value)), per_thread,
            allow_tma);
}

void Builder::for_each_element(const Operand& target, const Expr& value, ElementWise action,
                               const Loc& loc) {
  kernel("a tile operation", loc);
  const Expr scalar = settle(value, loc);
  check_visible(scalar, loc);
  const Region region = settled(widen(target, target, loc), loc);
  const std::vector<int> axes = region.axes(target.is_point() ? 0 : 1);
  Nest nest;
  for (const int axis : axes) nest.add(region.extents[axis], tile_bound(region, axis));
  const Expr written = region.at(axes, nest.vars);
  emit_nest(nest.vars, nest.extents, nest.guarded(inside(written, axes), action(written, scalar)),
            target.is_point() || target.buffer()->scope == Scope::Local, true);
}

void Builder::copy(const Operand& from, const Operand& to, bool allow_tma, const Loc& loc) {
  const bool may_overlap = storage(from.buffer()) == storage(to.buffer());
  const Region source = widen(from, to, loc);
  const auto is_static = [](const Expr& e) { return e.as_int() > 0; };
  if (may_overlap && !source.axes().empty() && std::ranges::all_of(source.extents, is_static)) {
    const Scope scope = from.buffer()->scope == Scope::Local ? Scope::Local : Scope::Fragment;
    const Buffer held =
        allocate(from.buffer()->name, from.buffer()->type, scope, source.extents, loc);
    copy(source, held, allow_tma, loc);
    copy(held, widen(to, from, loc), allow_tma, loc);
    return;
  }
  pair_up(
      "copy", from, to, allow_tma,
      [&](const Expr& target, const Expr& value) { return make_store(target, value, loc); }, loc);
}

void Builder::copy_as(const Operand& from, const Operand& to, const CopyFlags& flags,
                      const Loc& loc) {
  check_scopes(flags.completion, from.buffer(), to.buffer(), loc);
  const Expr barrier = flags.barrier.defined() ? mbarrier(flags.barrier, loc) : Expr();
  if (flags.completion == Completion::OwnBarrier && !barrier.defined())
    throw CompileError(loc, "a TMA load needs the barrier that is to count its bytes");
  const Expr multicast =
      flags.multicast.defined() ? settle(cast(i32, flags.multicast), loc) : Expr();
  if (flags.completion != Completion::InOrder) check_collective("an asynchronous copy", loc);
  copy(from, to, flags.allow_tma, loc);

  Stmt& made = frames_.back().body.back();
  if (made.as<Parallel>() != nullptr) {
    Parallel loop = *made.as<Parallel>();
    if (flags.threads) check_thread_map(*flags.threads, loop.extents, loc);
    loop.completion = flags.completion;
    loop.barrier = barrier;
    loop.multicast = multicast;
    loop.eviction = flags.eviction;
    loop.given = flags.threads;
    made = {std::move(loop), loc};
  }
  if (flags.completion == Completion::OwnGroup) emit(make_call(Intrinsic::CopyCommit, {}, loc));
}

void Builder::copy_to_block(const Operand& from, const Operand& to, const Expr& rank,
                            const Expr& barrier, const Loc& loc) {
  check_collective("a copy to another block", loc);
  if (to.buffer()->scope != Scope::Shared || to.buffer()->type.total_bits() < 8) {
    throw CompileError(
        loc, format("only whole bytes of another block's shared memory can be "
                    "written, and `{}` is a {} buffer of {}",
                    to.buffer()->name, scope_name(to.buffer()->scope), to.buffer()->type.name()));
  }
  const Expr block = settle(cast(i32, rank), loc);
  const auto store = [&](const Expr& target, const Expr& value) {
    return make_call(Intrinsic::RemoteStore, {target, block, cast(target->buffer->type, value)},
                     loc);
  };
  pair_up("copy", from, to, false, store, loc);
  if (!barrier.defined()) return;
  emit(make_call(Intrinsic::SyncRole, {}, loc));
  open_parallel({1}, loc);
  instruct(Intrinsic::RemoteArrive, {barrier, block}, loc);
  close();
}

void Builder::prefetch(const Operand& part, const Loc& loc) {
  constexpr int kLineBits = 1024;
  check_collective("a prefetch", loc);
  if (part.buffer()->scope != Scope::Global)
    throw CompileError(loc, format("`{}` is not in global memory", part.buffer()->name));
  Region region = settled(widen(part, part, loc), loc);
  const int per_line = kLineBits / part.buffer()->type.total_bits();
  region.extents.back() = ceil_div(region.extents.back(), per_line);
  std::vector<Expr> index = open_parallel(region.extents, loc);
  index.back() = index.back() * per_line;
  for (size_t d = 0; d < index.size(); ++d) index[d] = index[d] + region.corner->args[d];
  emit(make_call(Intrinsic::Prefetch, {make_address(region.buffer(), index)}, loc));
  close();
}

void Builder::fill(const Operand& target, const Expr& value, const Loc& loc) {
  const auto assign = [&](const Expr& to, const Expr& v) { return make_store(to, v, loc); };
  const auto found = reducers_.find(target.buffer());
  if (found == reducers_.end()) return for_each_element(target, value, assign, loc);

  Reducer& reducer = found->second;
  const size_t earlier = std::exchange(reducer.depth, 0);
  const bool starts = earlier == 0 || widen(target, target, loc).is_whole();
  if (starts) fill(reducer.partial, Reduce{{}, reducer.partial, 0, reducer.kind}.identity(), loc);
  for_each_element(target, value, assign, loc);
  reducer.depth = starts ? frames_.size() : earlier;
}

void Builder::transpose(const Operand& from, const Operand& to, const Loc& loc) {
  Region source = matrix(from, loc);
  const Region target = matrix(to, loc);
  const std::vector<int> rows = source.axes(2);
  const std::vector<int> columns = target.axes(2);
  if (!same(source.extents[rows[0]], target.extents[columns[1]]) ||
      !same(source.extents[rows[1]], target.extents[columns[0]])) {
    throw CompileError(
        loc, format("transpose: the extents {} of `{}` are not those of `{}`, {}, exchanged",
                    to_text(target.extents), to.buffer()->name, from.buffer()->name,
                    to_text(source.extents)));
  }
  if (storage(from.buffer()) == storage(to.buffer())) {
    const Buffer held =
        allocate(from.buffer()->name, from.buffer()->type, Scope::Fragment, source.extents, loc);
    copy(source, held, true, loc);
    source = whole(held);
  }
  Nest nest;
  for (const int axis : rows) nest.add(source.extents[axis], {});
  const std::vector<Expr> exchanged{nest.vars[1], nest.vars[0]};
  emit_nest(nest.vars, nest.extents,
            make_store(target.at(columns, exchanged), load_of(source.at(rows, nest.vars)), loc),
            from.buffer()->scope == Scope::Local || to.buffer()->scope == Scope::Local, true);
}

void Builder::atomic_tile(Intrinsic kind, const Operand& target, const Operand& values,
                          MemoryOrder order, const Loc& loc) {
  check_atomic(kind, target.buffer(), loc);
  const auto update = [&](const Expr& to, const Expr& value) {
    return make_call(kind, {to, cast(to->buffer->type, value), static_cast<int>(order)}, loc);
  };
  pair_up("an atomic", values, target, true, update, loc);
}

void Builder::atomic_fill(Intrinsic kind, const Operand& target, const Expr& value,
                          MemoryOrder order, const Loc& loc) {
  check_atomic(kind, target.buffer(), loc);
  const auto update = [&](const Expr& to, const Expr& scalar) {
    return make_call(kind, {to, cast(to->buffer->type, scalar), static_cast<int>(order)}, loc);
  };
  for_each_element(target, value, update, loc);
}

/// A point stands for the rest of the last two dimensions.
Region Builder::matrix(const Operand& operand, const Loc& loc) {
  const Buffer& buffer = operand.buffer();
  Region region = widen(operand, operand, loc);
  for (int axis = std::max(buffer->rank() - 2, 0); operand.is_point() && axis < buffer->rank();
       ++axis) {
    region.extents[axis] = resolve(buffer->shape[axis] - operand.corner->args[axis]);
  }
  if (region.axes(2).size() != 2) {
    throw CompileError(loc, format("`{}` has the extents {}, which are not those of a matrix",
                                   buffer->name, to_text(region.extents)));
  }
  region.extents = tile_shape(region.extents, loc);
  return settled(std::move(region), loc);
}

void Builder::gemm(const Operand& a, const Operand& b, const Operand& c, const GemmFlags& flags,
                   const Loc& loc) {
  check_collective("a gemm", loc);
  Gemm op{matrix(a, loc),    matrix(b, loc),    matrix(c, loc),
          flags.transpose_a, flags.transpose_b, settle(cast(boolean, flags.clear), loc),
          flags.policy};
  op.async = flags.async;
  check_gemm(op, loc);
  for (Region* operand : {&op.a, &op.b}) {
    if (storage(operand->buffer()) != storage(c.buffer())) continue;
    const Buffer held =
        allocate(c.buffer()->name, operand->buffer()->type, Scope::Fragment, operand->extents, loc);
    copy(*operand, held, true, loc);
    *operand = whole(held);
  }
  emit({std::move(op), loc});
}

Buffer Builder::as_fragment(const Region& region, Type type, bool filled, const Loc& loc) {
  const Buffer& buffer = region.buffer();
  if (region.is_whole() && buffer->scope == Scope::Fragment) return buffer;
  Buffer fragment = allocate(buffer->name, type, Scope::Fragment, region.extents, loc);
  if (filled) copy(region, fragment, true, loc);
  return fragment;
}

void Builder::reduce_in_thread(const Reduce& op, const Region& from, const Region& to,
                               const Loc& loc) {
  Nest nest;
  std::vector<int> kept = from.axes();
  std::erase(kept, op.axis);
  for (const int axis : kept) nest.add(from.extents[axis], {});
  const Expr total = make_load(allocate("total", op.result->type, Scope::Local, {1}, loc), {0});
  const Expr result = load_of(to.at(to.axes(), nest.vars));
  const Expr step = make_var("k");
  visible_[step.get()] = true;
  kept_.push_back(std::make_shared<Expr>(step));
  const Expr element = load_of(Region{from.at(kept, nest.vars)}.at({op.axis}, {&step, 1}));
  const Block body{make_store(total, op.clear ? op.identity() : result, loc),
                   {For{step,
                        from.extents[op.axis],
                        {make_store(total, op.combine(total, op.term(element)), loc)},
                        LoopKind::Unrolled},
                    loc},
                   make_store(result, total, loc)};
  emit_nest(nest.vars, nest.extents, {If{true, body}, loc}, true, true);
}

void Builder::reduce(Reduction kind, const Operand& source, const Operand& result,
                     const ReduceFlags& flags, const Loc& loc) {
  kernel("a reduction", loc);
  Region from = settled(widen(source, source, loc), loc);
  const Region to = settled(widen(result, result, loc), loc);
  from.extents = tile_shape(from.extents, loc);
  const int rank = source.buffer()->rank();
  if (flags.axis < -rank || flags.axis >= rank) {
    throw CompileError(loc, format("reduce: `{}` has {} dimensions, so there is no dimension {}",
                                   source.buffer()->name, rank, flags.axis));
  }
  Reduce op{source.buffer(), result.buffer(),    (flags.axis + rank) % rank, kind,
            flags.clear,     flags.propagate_nan};
  if (kind >= Reduction::BitAnd && op.result->type.is_float()) {
    throw CompileError(loc, format("a bitwise reduction needs integers, but `{}` is {}",
                                   op.result->name, op.result->type.name()));
  }
  Region reduced = from;
  reduced.extents[op.axis] = 1;
  if (!std::ranges::equal(spread_extents(reduced), spread_extents(to), same)) {
    throw CompileError(
        loc,
        format("reduce: dimension {} of `{}` leaves the extents {}, but `{}` has {}", op.axis,
               op.source->name, to_text(reduced.extents), op.result->name, to_text(to.extents)))
        .note(op.result->loc, format("`{}` is allocated here", op.result->name));
  }
  if (op.source->scope == Scope::Local && op.result->scope == Scope::Local) {
    reduce_in_thread(op, from, to, loc);
    return;
  }
  if (op.source->scope == Scope::Local || op.result->scope == Scope::Local) {
    throw CompileError(loc, format("reduce: only one of `{}` and `{}` is local to a thread",
                                   op.source->name, op.result->name));
  }
  check_collective("a reduction", loc);
  op.source = as_fragment(from, op.source->type, true, loc);
  op.result = as_fragment(to, op.result->type, !op.clear, loc);
  emit({op, loc});
  if (op.result != result.buffer()) copy(op.result, to, true, loc);
}

}  // namespace tilewright
