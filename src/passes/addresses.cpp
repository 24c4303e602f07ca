#include "passes/addresses.h"

#include "layout/panels.h"

namespace tilewright {
namespace {

Expr global_offset(const Expr& access) {
  const BufferNode& tensor = *access->buffer;
  Expr span = make_int(i64, 0);
  for (int i = 0; i < tensor.rank(); ++i)
    span = span + abs(cast(i64, tensor.shape[i] - 1) * tensor.strides[i]);
  const Type type = span.as_int().value_or(INT64_MAX) < INT32_MAX ? i32 : i64;
  Expr total = make_int(type, 0);
  for (int i = 0; i < tensor.rank(); ++i) {
    // The stride of a dimension of extent 1 is never checked, so it must not be used.
    if (!is_const(tensor.shape[i], 1))
      total = total + cast(type, access->args[i]) * cast(type, tensor.strides[i]);
  }
  return total;
}

bool is_global(const Expr& e) { return is_access(e) && e->buffer->scope == Scope::Global; }

Expr guard_of(const Expr& access, bool every_scope) {
  if (is_global(access)) return in_bounds(access);
  if (!every_scope) return true;
  return offset(access) >= 0 && offset(access) < access->buffer->elements();
}

Expr guard_loads(const Expr& e, const Facts& facts, bool every_scope) {
  if (!e->has_load) return e;
  std::vector<Expr> args;
  for (const Expr& arg : e->args) {
    const bool is_chosen = !args.empty() && args.size() == 1 &&
                           (e->op == Op::Select || (e->op == Op::And && e.type().is_bool()));
    args.push_back(is_chosen && arg->has_load ? guard_loads(arg, facts.with(args[0]), every_scope)
                                              : guard_loads(arg, facts, every_scope));
  }
  const Expr result = with_args(e, std::move(args));
  if (e->op != Op::Load) return result;
  return fold(Op::Select, e.type(),
              {facts.simplify(guard_of(result, every_scope)), result, make_zero(e.type())});
}

/// Whether the statement does nothing if it names an element outside a tensor.
bool is_skipped_outside(const Stmt& stmt) {
  const auto* call = stmt.as<Call>();
  if (call == nullptr) return stmt.as<Store>() != nullptr;
  return info(call->intrinsic).operands == "avc" || call->intrinsic == Intrinsic::Prefetch ||
         (call->intrinsic == Intrinsic::Foreign && !call->result.defined());
}

Block guard_call(const Call& call, const Expr& inside, const Loc& loc) {
  if (!call.result.defined()) return {{If{inside, {{call, loc}}}, loc}};
  const Type type = call.result.type();
  const Buffer old = make_scratch("old", type, Scope::Local, {1}, loc);
  const Expr held = make_load(old, {0, 0});
  Call inner = call;
  inner.result = make_var("old", type);
  return {{Allocate{old}, loc},
          {If{inside,
              {{inner, loc}, make_store(held, inner.result, loc)},
              {make_store(held, make_zero(type), loc)}},
           loc},
          {Let{call.result, held}, loc}};
}

}  // namespace

Expr with_offset(const Expr& access) {
  std::vector<Expr> args(access->args.begin(), access->args.begin() + access->buffer->rank());
  args.push_back(is_global(access) ? global_offset(access) : shared_offset(access->buffer, args));
  return make_expr(access->op, access->type, std::move(args), access->buffer);
}

Block add_offsets(const Block& body) {
  return rewrite_exprs(
      body, [](const Expr& e) { return is_access(e) && !has_offset(e) ? with_offset(e) : e; });
}

Expr in_bounds(const Expr& access) {
  Expr inside = true;
  for (int i = 0; i < access->buffer->rank(); ++i) {
    inside = inside && access->args[i] >= 0 && access->args[i] < access->buffer->shape[i];
  }
  return inside;
}

Block guard_accesses(const Block& body, const Place& start, bool every_scope) {
  return rewrite(body, start, [&](const Stmt& old, const Place& place) -> Replacement {
    const Stmt stmt =
        map_exprs(old, [&](const Expr& e) { return guard_loads(e, place.facts, every_scope); });
    if (!is_skipped_outside(stmt)) return Block{stmt};
    Expr inside = true;
    for_each_expr(stmt, [&](const Expr& e) {
      if (e->op == Op::Address) inside = inside && guard_of(e, every_scope);
    });
    inside = place.facts.simplify(inside);
    if (is_const(inside, 1)) return Block{stmt};
    return stmt.as<Call>() != nullptr ? guard_call(*stmt.as<Call>(), inside, stmt.loc())
                                      : Block{{If{inside, {stmt}}, stmt.loc()}};
  });
}

}  // namespace tilewright
