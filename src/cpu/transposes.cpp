#include "cpu/transposes.h"

#include <algorithm>

#include "passes/addresses.h"

namespace tilewright::cpu {
namespace {

/// The one dimension of `access` that `var` moves along, if it does so by ones, and alone.
std::optional<int> axis_of(const Expr& access, const Expr& var, const Expr& other) {
  std::optional<int> found;
  for (int axis = 0; axis < access->buffer->rank(); ++axis) {
    const Expr& index = access->args[axis];
    if (!uses(index, var)) continue;
    const Expr rest = (read_linear(index) - Linear(var)).build(index.type());
    if (found || uses(rest, var) || uses(rest, other)) return std::nullopt;
    found = axis;
  }
  return found;
}

/// From one row to the next, if `access` goes through a matrix whose rows are contiguous.
std::optional<Expr> pitch_of(const Expr& access, const Expr& row, const Expr& column) {
  const BufferNode& buffer = *access->buffer;
  const std::optional<int> down = axis_of(access, row, column);
  const std::optional<int> across = axis_of(access, column, row);
  if (!down || !across || !is_const(buffer.strides[*across], 1) || buffer.is_addressed ||
      buffer.scope == Scope::Local || storage(access->buffer)->panels.width_bytes != 0 ||
      std::ranges::any_of(access->args, [](const Expr& index) { return index->has_load; })) {
    return std::nullopt;
  }
  return buffer.strides[*down];
}

const For* whole_vectors(const Stmt& stmt, int lanes) {
  const auto* loop = stmt.as<For>();
  return loop != nullptr && loop->kind == LoopKind::Unordered && loop->body.size() == 1 &&
                 loop->extent.as_int().value_or(1) % lanes == 0
             ? loop
             : nullptr;
}

Replacement in_squares(const Stmt& stmt, int lanes) {
  const For* outer = whole_vectors(stmt, lanes);
  const For* inner = outer != nullptr ? whole_vectors(outer->body[0], lanes) : nullptr;
  const auto* store = inner != nullptr ? inner->body[0].as<Store>() : nullptr;
  if (store == nullptr || store->value->op != Op::Load || store->value.type().bits != 32 ||
      storage(store->target->buffer) == storage(store->value->buffer)) {
    return std::nullopt;
  }
  const bool stores_rows = pitch_of(store->target, outer->var, inner->var).has_value();
  const Expr& row = stores_rows ? outer->var : inner->var;
  const Expr& column = stores_rows ? inner->var : outer->var;
  const std::optional<Expr> to_pitch = pitch_of(store->target, row, column);
  const std::optional<Expr> from_pitch = pitch_of(store->value, column, row);
  if (!to_pitch || !from_pitch) return std::nullopt;

  const auto at = [&](const Expr& access, const Expr& i, const Expr& j) {
    return substitute(address_of(access), {{outer->var, i}, {inner->var, j}});
  };
  const auto is_inside = [&](const Expr& access) {
    return in_bounds(at(access, 0, 0)) &&
           in_bounds(at(access, outer->extent - 1, inner->extent - 1));
  };
  const Loc& loc = stmt.loc();
  const Expr i = make_var("square");
  const Expr j = make_var("square");
  const Stmt turn = make_call(Intrinsic::Transpose,
                              {at(store->target, i * lanes, j * lanes), *to_pitch,
                               at(store->value, i * lanes, j * lanes), *from_pitch},
                              loc);
  const Block squares = serial_nest({i, j}, {outer->extent / lanes, inner->extent / lanes}, {turn},
                                    LoopKind::Serial, loc);
  return Block{{If{is_inside(store->target) && is_inside(store->value), squares, {stmt}}, loc}};
}

}  // namespace

Block find_transposes(const Block& body, Cpu cpu) {
  if (cpu.lanes() == 1) return body;
  return rewrite(body, [&](const Stmt& stmt) { return in_squares(stmt, cpu.lanes()); });
}

}  // namespace tilewright::cpu
