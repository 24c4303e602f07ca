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

Expr guard_loads(const Expr& e, const Facts& facts) {
  if (!e->has_load) return e;
  std::vector<Expr> args;
  for (const Expr& arg : e->args) {
    const bool is_chosen = !args.empty() && args.size() == 1 &&
                           (e->op == Op::Select || (e->op == Op::And && e.type().is_bool()));
    args.push_back(is_chosen && arg->has_load ? guard_loads(arg, facts.with(args[0]))
                                              : guard_loads(arg, facts));
  }
  const Expr result = with_args(e, std::move(args));
  if (e->op != Op::Load || !is_global(e)) return result;
  return fold(Op::Select, e.type(),
              {facts.simplify(in_bounds(result)), result, make_zero(e.type())});
}

Block guard_atomic(const Call& atomic, const Expr& inside, const Loc& loc) {
  if (!atomic.result.defined()) return {{If{inside, {{atomic, loc}}}, loc}};
  const Type type = atomic.result.type();
  const Buffer old = make_scratch("old", type, Scope::Local, {1}, loc);
  const Expr held = make_load(old, {0, 0});
  Call inner = atomic;
  inner.result = make_var("old", type);
  return {{Allocate{old}, loc},
          {If{inside,
              {{inner, loc}, make_store(held, inner.result, loc)},
              {make_store(held, make_zero(type), loc)}},
           loc},
          {Let{atomic.result, held}, loc}};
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

Block guard_accesses(const Block& body, const Place& start) {
  return rewrite(body, start, [](const Stmt& old, const Place& place) -> Replacement {
    const Stmt stmt = map_exprs(old, [&](const Expr& e) { return guard_loads(e, place.facts); });
    const auto* store = stmt.as<Store>();
    const auto* call = stmt.as<Call>();
    const bool is_atomic = call != nullptr && call->intrinsic >= Intrinsic::AtomicAdd &&
                           call->intrinsic <= Intrinsic::AtomicMin;
    const Expr target = store != nullptr ? store->target : (is_atomic ? call->args[0] : Expr());
    const Expr inside =
        target.defined() && is_global(target) ? place.facts.simplify(in_bounds(target)) : true;
    if (is_const(inside, 1)) return Block{stmt};
    return is_atomic ? guard_atomic(*call, inside, stmt.loc())
                     : Block{{If{inside, {stmt}}, stmt.loc()}};
  });
}

}  // namespace tilewright
