// Reducers and scans, which the builder writes in terms of loops and reductions.
#include <cmath>

#include <algorithm>
#include <utility>
#include "ir/walk.h"
#include "lang/builder.h"
#include "lang/rules.h"
#include "support/check.h"
#include "support/formats.h"
#include "support/integers.h"

namespace tilewright {

Buffer Builder::scratch(std::string name, Type type, Scope scope, const std::vector<int64_t>& shape,
                        const Loc& loc) {
  Buffer buffer = make_scratch(std::move(name), type, scope, shape, loc);
  define(buffer);
  if (scope != Scope::Shared) emit({Allocate{buffer}, loc});
  return buffer;
}

namespace {

/// False where the store plainly does something else to its target.
bool may_update(const Store& store, Reduction kind) {
  Expr value = store.value;
  while (value->op == Op::Cast) value = value->args[0];
  const bool adds = value->op == Op::Add || value->op == Op::Sub;
  if ((adds && kind != Reduction::Sum) || (value->op == Op::Max && kind != Reduction::Max) ||
      (value->op == Op::Min && kind != Reduction::Min) || value->op == Op::Mul) {
    return false;
  }
  return value->has_load || value->op == Op::Var;
}

}  // namespace

Buffer Builder::allocate_reducer(std::string name, Type type, std::vector<Expr> shape,
                                 Reduction kind, const Loc& loc) {
  check_collective("a reducer", loc);
  if (kind != Reduction::Sum && kind != Reduction::Max && kind != Reduction::Min)
    throw CompileError(loc, "a reducer takes a sum, a maximum or a minimum");
  Buffer reducer = allocate(std::move(name), type, Scope::Fragment, std::move(shape), loc);
  reducers_[reducer] = {allocate("partial", type, Scope::Local, reducer->shape, loc), kind};
  return reducer;
}

Builder::Reducer& Builder::as_reducer(const Buffer& buffer, const Loc& loc) {
  const auto found = reducers_.find(buffer);
  if (found != reducers_.end()) return found->second;
  throw CompileError(loc, format("`{}` was not allocated as a reducer", buffer->name));
}

void Builder::check_reducers(const Stmt& stmt) const {
  const auto* store = stmt.as<Store>();
  for (const auto& [whole, reducer] : reducers_) {
    if (!reducer.is_filled()) continue;
    if (std::ranges::count(storages({stmt}), whole) > 0) {
      throw CompileError(stmt.loc(), format("the reducer `{}` is not finalised yet", whole->name))
          .hint("until then, only its own elements can be used, and only to update them");
    }
    if (store != nullptr && store->target->buffer == reducer.partial &&
        !may_update(*store, reducer.kind)) {
      throw CompileError(
          stmt.loc(),
          format("this is not an update by the operation of the reducer `{}`", whole->name));
    }
  }
}

void Builder::start_reducer(const Buffer& reducer, const Expr& start, const Loc& loc) {
  const Reduce op{{}, reducer, 0, as_reducer(reducer, loc).kind};
  fill(reducer, start.defined() ? start : op.identity(), loc);
}

void Builder::update_reducer(const Expr& element, const Expr& value, const Loc& loc) {
  for (const auto& [whole, reducer] : reducers_) {
    if (reducer.partial != element->buffer) continue;
    const Reduce op{{}, whole, 0, reducer.kind};
    return store(element, op.combine(element, op.term(value)), loc);
  }
  throw CompileError(loc, format("`{}` is not a reducer that is filled", element->buffer->name));
}

void Builder::finalize(const Buffer& reducer, const Loc& loc) {
  check_collective("the end of a reducer", loc);
  Reducer& state = as_reducer(reducer, loc);
  const size_t depth = std::exchange(state.depth, 0);
  if (depth == 0) {
    throw CompileError(loc, format("the reducer `{}` has not been filled", reducer->name))
        .hint("clear or fill it before each round of updates");
  }
  for (const Frame& frame : std::span(frames_).subspan(std::min(depth, frames_.size()))) {
    const auto* branch = frame.shell->as<If>();
    if (branch != nullptr && !uses(resolve(branch->condition), linear_thread_index(loc))) continue;
    throw CompileError(loc, format("the reducer `{}` is filled outside this {}", reducer->name,
                                   branch != nullptr ? "role" : "loop"))
        .hint("fill and finalise it in the same place");
  }
  check_visible(whole(reducer).corner, loc);
  emit({Reduce{state.partial, reducer, 0, state.kind, false}, loc});
}

/// Each line is cut into runs. A thread scans each run, another the runs' totals, and then every
/// element takes the total of the runs before its own.
void Builder::scan(Reduction kind, const Operand& source, const Operand& result, int axis,
                   bool reverse, const Loc& loc) {
  check_collective("a scan", loc);
  const Buffer& input = source.buffer();
  if (source.is_point() || input->scope == Scope::Local || result.buffer()->scope == Scope::Local)
    throw CompileError(loc, "a scan takes a tile or a region that all the threads share");
  if (axis < -input->rank() || axis >= input->rank()) {
    throw CompileError(loc, format("scan: `{}` has {} dimensions, so there is no dimension {}",
                                   input->name, input->rank(), axis));
  }
  const std::vector<Expr> shape = tile_shape(source.extents, loc);
  const size_t along = (axis + input->rank()) % input->rank();
  const int64_t length = constant(shape[along]);
  const int64_t outer = constant(product(std::span(shape).first(along)));
  const int64_t inner = constant(product(std::span(shape).subspan(along + 1)));
  // An odd run keeps neighbouring threads in different banks.
  const int64_t run = static_cast<int64_t>(std::sqrt(length)) | 1;
  const int64_t runs = pieces(length, run);

  const Type wanted = result.buffer()->type;
  const Type type = summed_as(wanted);
  const Buffer lines = scratch("scan", type, Scope::Shared, {outer, length, inner}, loc);
  const Buffer offsets = scratch("scan_offsets", type, Scope::Shared, {outer, runs, inner}, loc);
  const Buffer as_tile = make_view(lines, lines->name, type, shape, loc);
  const Reduce op{{}, lines, 0, kind};
  const auto line_at = [&](const Expr& o, const Expr& position, const Expr& i) {
    return make_load(lines, {o, reverse ? length - 1 - position : position, i});
  };
  const auto running = [&] {
    Expr total = make_load(scratch("total", type, Scope::Local, {1}, loc), {0});
    store(total, op.identity(), loc);
    return total;
  };

  copy(source, as_tile, false, loc);

  std::vector<Expr> at = open_parallel({outer, runs, inner}, loc);
  Expr total = running();
  const Expr position = at[1] * run + open_loop(0, run, 1, LoopKind::Unrolled, 0, loc);
  open_if(position < length, loc);
  store(total, op.combine(total, line_at(at[0], position, at[2])), loc);
  store(line_at(at[0], position, at[2]), total, loc);
  close();
  close();
  store(make_load(offsets, at), total, loc);
  close();

  at = open_parallel({outer, inner}, loc);
  total = running();
  const Expr offset =
      make_load(offsets, {at[0], open_loop(0, runs, 1, LoopKind::Unrolled, 0, loc), at[1]});
  const Expr next = bind("next", op.combine(total, offset), loc);
  store(offset, total, loc);
  store(total, next, loc);
  close();
  close();

  at = open_parallel({outer, length, inner}, loc);
  const Expr element = line_at(at[0], at[1], at[2]);
  store(element, op.combine(make_load(offsets, {at[0], at[1] / run, at[2]}), element), loc);
  close();

  copy(as_tile, result, false, loc);
}

}  // namespace tilewright
