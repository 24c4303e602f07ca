#include "cpu/reductions.h"

#include "passes/tile_rewrites.h"
#include "support/formats.h"

namespace tilewright::cpu {
namespace {

/// Whether threads do anything with `partial` outside parallel loops, other than to fill it.
bool is_used_by_threads(const Block& body, const Buffer& partial, const Place& top) {
  bool found = false;
  walk(body, top, [&](const Stmt& stmt, const Place& place) {
    if (place.in_parallel || stmt.as<Reduce>() != nullptr) return;
    const auto* store = stmt.as<Store>();
    for_each_own_access(stmt, [&](const Access& access) {
      found |= storage(access.buffer()) == partial &&
               (access.reads || store == nullptr || store->value->op != Op::Const);
    });
  });
  return found;
}

Block merge_reducer(const Block& body, const Buffer& partial) {
  const Buffer merged =
      make_scratch(partial->name, partial->type, Scope::Shared, partial->extents(), partial->loc);
  return rewrite(replace_storage(body, partial, merged), [&](const Stmt& stmt) -> Replacement {
    const auto* op = stmt.as<Reduce>();
    if (op == nullptr || op->source != merged) return std::nullopt;
    return Block{loop_over(merged, [&](const std::vector<Expr>& at) {
      const Expr total = make_load(op->result, at);
      return make_store(total, op->combine(total, make_load(merged, at)), stmt.loc());
    })};
  });
}

}  // namespace

Block merge_reducers(const Block& body, const Context& context) {
  Block result = body;
  for (const Buffer& buffer : storages(body)) {
    const auto ends_it = [&](const Stmt& stmt) {
      return stmt.as<Reduce>() != nullptr && stmt.as<Reduce>()->source == buffer;
    };
    if (buffer->scope == Scope::Local && any_stmt(body, ends_it) &&
        !is_used_by_threads(body, buffer, context.top)) {
      result = merge_reducer(result, buffer);
    }
  }
  return result;
}

Block expand_reductions(const Block& body) {
  return rewrite(body, [](const Stmt& stmt) -> Replacement {
    const auto* op = stmt.as<Reduce>();
    if (op == nullptr) return std::nullopt;
    const Loc& loc = stmt.loc();
    const Type type = summed_as(op->result->type);

    Parallel loop{.is_tile_operation = true};
    std::vector<Expr> at;
    for (int axis = 0; axis < op->source->rank(); ++axis) {
      at.push_back(make_var(axis == op->axis ? "k" : "i"));
      if (axis == op->axis) continue;
      loop.vars.push_back(at.back());
      loop.extents.push_back(op->source->shape[axis]);
    }
    const Expr total = make_load(make_scratch("total", type, Scope::Local, {1}, loc), {0});
    const Expr term = cast(type, op->term(make_load(op->source, at)));
    const Expr old =
        make_load(op->result, unflatten(flatten(loop.vars, loop.extents), op->result->shape));
    loop.body = {{Allocate{total->buffer}, loc},
                 make_store(total, op->identity(), loc),
                 {For{at[op->axis],
                      op->source->shape[op->axis],
                      {make_store(total, op->combine(total, term), loc)},
                      LoopKind::Unordered},
                  loc},
                 make_store(old, op->clear ? total : op->combine(cast(type, old), total), loc)};
    return Block{{std::move(loop), loc}};
  });
}

}  // namespace tilewright::cpu
