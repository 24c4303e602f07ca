#include "passes/given_layouts.h"

#include "passes/audit.h"
#include "support/check.h"

namespace tilewright {
namespace {

/// Programs number the threads of a role from the block's first, or from its own.
bool suits(const ThreadMap& map, ThreadRange threads) {
  return map.layout && map.layout->thread_count() <= threads.count &&
         (map.first_thread == 0 || map.first_thread == threads.begin);
}

/// Whether it could show which thread runs which iteration.
bool is_observable(const Parallel& loop, const Expr& thread) {
  std::set<Buffer> own;
  walk(loop.body, [&](const Stmt& stmt) {
    if (const auto* allocate = stmt.as<Allocate>()) own.insert(allocate->buffer);
  });
  const auto is_kept = [&](const Buffer& b) {
    return b->scope == Scope::Local && !own.contains(b);
  };
  return loop.completion == Completion::OwnGroup || uses(loop.body, thread) ||
         std::ranges::any_of(storages(loop.body), is_kept) || iterations_may_meet(loop);
}

/// The threads that hold the element which each iteration names.
ThreadMap holders_of(const Parallel& loop, const Expr& element, const Layout& layout) {
  std::vector<Binding> bindings;
  for (const Stmt& stmt : loop.body) {
    if (const auto* let = stmt.as<Let>())
      bindings.push_back({let->var, substitute(let->value, bindings)});
  }
  const Expr replica = make_var("replica");
  const Expr thread = substitute(
      layout.thread_of(layout.from_index(indices(element), element->buffer->shape), replica),
      bindings);
  // The index may also name a serial loop's variable, which must not change the thread.
  const Expr by_iteration = rewrite(simplify(thread), [&](const Expr& node) {
    const auto is_it = [&](const Expr& var) { return same(var, node); };
    const bool is_other =
        node->op == Op::Var && !is_it(replica) && std::ranges::none_of(loop.vars, is_it);
    return is_other ? make_zero(node.type()) : node;
  });
  std::vector<int64_t> extents;
  for (const Expr& extent : loop.extents) extents.push_back(constant(extent));
  return fit_layout(extents, layout.replicas(), loop.vars, replica, by_iteration, {});
}

class Adopter {
 public:
  Adopter(const Launch& kernel, const Context& context, FragmentLayouts& pinned)
      : context_(context), pinned_(pinned) {
    for (const Annotation& annotation : kernel.annotations) {
      if (annotation.threads && !pinned.contains(annotation.buffer))
        maps_[annotation.buffer] = annotation.threads.get();
    }
  }

  Replacement operator()(const Stmt& stmt, const Place& place) const {
    if (!is_collective(stmt) && !lends_registers(stmt)) return std::nullopt;
    const Loc& loc = stmt.loc();
    const auto* loop = stmt.as<Parallel>();
    const auto is_strict = [&] {
      return loop != nullptr ? is_observable(*loop, place.thread)
                             : is_call(stmt, Intrinsic::Foreign);
    };
    std::optional<Expr> written;
    std::optional<Expr> read;
    for (const Access& access : accesses({stmt})) {
      const auto map = maps_.find(storage(access.buffer()));
      if (map == maps_.end() || place.in_parallel) continue;
      if (!suits(*map->second, place.threads)) {
        give_up(format("the layout of `{}`", access.buffer()->name), is_strict(), place, loc);
        continue;
      }
      pinned_[map->first] = *map->second->layout;
      if (auto& first = access.writes ? written : read; !first) first = access.element;
    }
    if (loop == nullptr) return std::nullopt;

    Parallel placed = *loop;
    const bool sums_in_registers = std::ranges::any_of(
        effects(loop->body).writes, [](const Buffer& b) { return b->scope == Scope::Fragment; });
    const std::optional<Expr>& leader = written || !sums_in_registers ? written : read;
    if (!placed.given && leader && product(loop->extents).as_int() && iterations_may_meet(*loop)) {
      placed.given = std::make_shared<ThreadMap>(
          holders_of(*loop, *leader, pinned_.at(storage((*leader)->buffer))));
    }
    if (!placed.given) return std::nullopt;
    if (suits(*placed.given, place.threads)) {
      placed.layout = std::make_shared<Layout>(*placed.given->layout);
    } else {
      give_up("this loop's layout", loop->given && is_strict(), place, loc);
      placed.given = nullptr;
    }
    return Block{{std::move(placed), loc}};
  }

 private:
  void give_up(const std::string& what, bool matters, const Place& place, const Loc& loc) const {
    const std::string message = format("{} is not a regular tiling of the {} threads that run here",
                                       what, place.threads.count);
    if (!matters) return context_.remark(loc, message + ", and is ignored");
    throw CompileError(loc, message + ", and results could depend on it")
        .hint("a thread's number must be a sum of quotients and remainders of the indices");
  }

  const Context& context_;
  FragmentLayouts& pinned_;
  std::map<Buffer, const ThreadMap*> maps_;
};

}  // namespace

Block gather_reducers(const Block& body, const Context& context) {
  return rewrite(body, context.top, [](const Stmt& stmt, const Place& place) -> Replacement {
    if (stmt.as<Reduce>() == nullptr || stmt.as<Reduce>()->source->scope != Scope::Local)
      return std::nullopt;
    Reduce reduce = *stmt.as<Reduce>();
    const Loc& loc = stmt.loc();
    const Buffer partial = reduce.source;
    const int64_t threads = place.threads.count;
    const int64_t elements = partial->elements();
    reduce.source = make_scratch(reduce.result->name + "_partials", partial->type, Scope::Fragment,
                                 {threads, elements}, loc);
    Parallel gather{{make_var("holder"), make_var("i")}, reduce.source->shape};
    gather.body = {make_store(make_address(reduce.source, gather.vars),
                              make_load(partial, unflatten(gather.vars[1], partial->shape)), loc)};
    const Layout by_rows{{threads, elements}, {{threads, 0, 1}}, {{elements, 1, 1}}};
    gather.given = std::make_shared<ThreadMap>(ThreadMap{by_rows.tidied()});
    return Block{{Allocate{reduce.source}, loc}, {std::move(gather), loc}, {reduce, loc}};
  });
}

Block adopt_layouts(const Launch& kernel, const Context& context, FragmentLayouts& pinned) {
  return rewrite(kernel.body, context.top, Adopter(kernel, context, pinned));
}

}  // namespace tilewright
