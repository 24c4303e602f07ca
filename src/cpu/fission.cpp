#include "cpu/fission.h"

#include "passes/dependence.h"
#include "passes/own_parts.h"

namespace tilewright::cpu {
namespace {

using enum Intrinsic;

/// A longer loop stays outside the loop over threads, since neighbouring threads usually read
/// neighbouring memory in each of its trips.
constexpr int64_t kLongestInnerLoop = 16;

/// An access to something that other threads see.
struct Touch {
  Access access;
  std::vector<OwnPart> parts;

  bool conflicts_with(const Touch& other) const {
    return storage(access.buffer()) == storage(other.access.buffer()) &&
           (access.writes || other.access.writes) && !(access.atomic && other.access.atomic) &&
           std::ranges::find_first_of(parts, other.parts) == parts.end();
  }
};

/// Where statements stand. Whenever they run, at least one of the threads is active.
struct Scene {
  Place place;
  /// Flags of each thread, one for each way in which it may have come here. A thread is active if
  /// it has the last, and then it has them all.
  std::vector<Expr> flags;
  /// Of the innermost loop, if threads leave it one by one: where its flag stands. The next says
  /// whether the thread is still in this trip.
  std::optional<size_t> loop;

  Expr active() const { return flags.empty() ? Expr(true) : flags.back() != 0; }
  Scene inside(const Stmt& stmt, const Block& inner) const {
    return {place.inside(stmt, inner), flags, loop};
  }
};

/// A block in the making.
struct Output {
  Block done;
  Block pending;  ///< What the next loop over threads will hold.
  std::vector<Touch> touches;
  Effects effects;  ///< Both of what is pending.
};

bool has_calls(const Block& block) {
  return any_stmt(block,
                  [](const Stmt& s) { return s.as<Call>() != nullptr && !is_call(s, Assume); });
}

class Splitter {
 public:
  Splitter(const Block& body, const Context& context, LayoutSource layouts)
      : top_(context.top),
        layouts_(layouts),
        written_(effects(body).writes),
        varying_(thread_dependence(body, context.top)),
        leave_apart_(any_stmt(
            body, [&](const Stmt& stmt) { return varying_.steers(stmt) && calls({stmt}, Exit); })) {
  }

  Block split(const Block& body) {
    if (body.empty()) return {};
    Scene scene{top_};
    Output out;
    if (leave_apart_) scene.flags.push_back(add_flag("present", true, scene, out, body[0].loc()));
    append(out.done, run(body, scene));
    return spill_across_cuts(out.done, counter_, top_.thread, top_.threads.count);
  }

 private:
  // What a statement is.

  /// Whether it names anything of a thread's own that it does not bind itself.
  bool sees_threads(const Stmt& stmt) const {
    std::set<const void*> own = bound_in({stmt});
    if (const auto* loop = stmt.as<Parallel>()) {
      for (const Expr& var : loop->vars) own.insert(var.get());
    }
    return any_node({stmt}, [&](const Expr& e) {
      if (!is_access(e)) return e->op == Op::Var && !own.contains(e.get()) && varying_.of(e);
      const Buffer& owner = storage(e->buffer);
      return owner->scope == Scope::Local && !own.contains(owner.get()) && varying_.of(owner);
    });
  }

  /// Whether doing it once is the same as every active thread doing it.
  bool is_uniform(const Stmt& stmt, const Scene& scene) const {
    if (const auto* let = stmt.as<Let>()) return !varying_.of(let->var);
    if (const auto* allocate = stmt.as<Allocate>())
      return allocate->buffer->scope != Scope::Local || !varying_.of(allocate->buffer);
    const auto counts_threads = [&](const Stmt& s) {
      if (is_call(s, Exit)) return leave_apart_;
      return s.as<Role>() != nullptr || is_collective(s) ||
             (s.as<Call>() != nullptr && !is_any(s, {Assume, Assert, Await}));
    };
    return !(scene.loop && jumps_out({stmt})) && !any_stmt({stmt}, counts_threads) &&
           !sees_threads(stmt);
  }

  std::vector<Touch> touches(const Stmt& stmt, const Place& start) const {
    std::vector<Touch> all;
    walk({stmt}, start, [&](const Stmt& inner, const Place& place) {
      for_each_own_access(inner, [&](const Access& access) {
        if (access.buffer()->scope != Scope::Local && written_.contains(storage(access.buffer())))
          all.push_back({access, own_parts(access.element, 1, place)});
      });
    });
    return all;
  }

  /// Programs must order their own accesses to global memory, so those are left out.
  bool exchanges_within(const Stmt& stmt, const Place& place) const {
    const std::vector<Touch> all = touches(stmt, place);
    for (auto one = all.begin(); one != all.end(); ++one) {
      const auto conflicts = [&](const Touch& other) { return one->conflicts_with(other); };
      if (one->access.buffer()->scope != Scope::Global && std::any_of(all.begin(), one, conflicts))
        return true;
    }
    return false;
  }

  /// Whether all threads go through it alike, and a part of it must or should not be repeated for
  /// each of them.
  bool has_common_part(const Stmt& stmt, const Scene& scene) const {
    if (stmt.as<Store>() != nullptr) return is_uniform(stmt, scene);
    if (varying_.steers(stmt)) return false;
    const auto* loop = stmt.as<For>();
    bool found = loop != nullptr && loop->kind != LoopKind::Vectorized &&
                 loop->kind != LoopKind::Unordered &&
                 loop->extent.as_int().value_or(INT32_MAX) > kLongestInnerLoop;
    for_each_block(stmt, [&](const Block& block) {
      for (const Stmt& inner : block) found = found || has_common_part(inner, scene);
    });
    return found;
  }

  bool has_cut(const Stmt& stmt, const Scene& scene) const {
    const auto cuts = [](const Stmt& s) {
      return is_collective(s) || s.as<Role>() != nullptr ||
             is_any(s, {SyncWarp, SyncRole, Await, Exit});
    };
    return any_stmt({stmt}, cuts) || jumps_out({stmt}) || has_common_part(stmt, scene) ||
           exchanges_within(stmt, scene.place);
  }

  // Loops over threads.

  Stmt over(ThreadRange threads, Block body, bool is_ordered, const Loc& loc) const {
    body.insert(body.begin(), {Let{top_.thread, counter_ + threads.begin}, loc});
    const LoopKind kind = is_ordered ? LoopKind::Serial : LoopKind::Unordered;
    return {For{counter_, threads.count, std::move(body), kind}, loc};
  }

  void cut(const Scene& scene, Output& out) const {
    if (out.pending.empty()) return;
    const Loc loc = out.pending.front().loc();
    out.done.push_back(
        over(scene.place.threads, {{If{scene.active(), std::move(out.pending)}, loc}}, false, loc));
    out = {std::move(out.done)};
  }

  void in_each_thread(const Stmt& stmt, const Scene& scene, Output& out) const {
    const std::vector<Touch> next = touches(stmt, scene.place);
    if (std::ranges::find_first_of(out.touches, next, &Touch::conflicts_with) != out.touches.end())
      cut(scene, out);
    out.pending.push_back(stmt);
    out.touches.insert(out.touches.end(), next.begin(), next.end());
    Effects more = effects({stmt});
    out.effects.reads.merge(more.reads);
    out.effects.writes.merge(more.writes);
  }

  void once(const Stmt& stmt, const Scene& scene, Output& out) const {
    if (has_calls({stmt}) || jumps_out({stmt}) || effects({stmt}).conflicts_with(out.effects))
      cut(scene, out);
    out.done.push_back(stmt);
  }

  // Flags.

  /// For every thread, active or not.
  void for_all(Block body, const Scene& scene, Output& out) const {
    cut(scene, out);
    const Loc loc = body.front().loc();
    out.done.push_back(over(scene.place.threads, std::move(body), false, loc));
  }

  /// A variable of each thread, which has `value` in the active ones and zero in the rest.
  Expr add_variable(const char* name, const Expr& value, const Scene& scene, Output& out,
                    const Loc& loc) const {
    Expr held = make_load(make_scratch(name, value.type(), Scope::Local, {1}, loc), {0});
    for_all(
        {{Allocate{held->buffer}, loc}, make_store(held, select(scene.active(), value, 0), loc)},
        scene, out);
    return held;
  }
  Expr add_flag(const char* name, const Expr& condition, const Scene& scene, Output& out,
                const Loc& loc) const {
    return add_variable(name, cast(i32, condition), scene, out, loc);
  }

  /// Of all the threads, active or not; at least zero.
  Expr greatest(const Expr& held, const Scene& scene, Output& out, const Loc& loc) const {
    Expr most = make_load(make_scratch("most", held.type(), Scope::Local, {1}, loc), {0});
    append(out.done, {{Allocate{most->buffer}, loc}, make_store(most, 0, loc)});
    for_all({make_store(most, max(most, held), loc)}, scene, out);
    return most;
  }

  /// Runs `body` if any thread of the scene is active.
  void run_if_any(const Block& body, const Scene& scene, Output& out) {
    if (body.empty()) return;
    const Loc& loc = body.front().loc();
    const Expr any =
        scene.flags.empty() ? Expr(true) : greatest(scene.flags.back(), scene, out, loc) != 0;
    out.done.emplace_back(If{any, run(body, scene)}, loc);
  }

  void clear_flags(size_t from, const Scene& scene, Output& out, const Loc& loc) const {
    for (const Expr& flag : std::span(scene.flags).subspan(from))
      out.pending.push_back(make_store(flag, 0, loc));
    cut(scene, out);
  }

  // Statements.

  Block run(const Block& block, Scene scene) {
    Output out;
    for (const Stmt& stmt : block) {
      run(stmt, scene, out);
      scene.place.pass(stmt);
      if ((scene.loop && jumps_out({stmt})) || (leave_apart_ && calls({stmt}, Exit))) {
        run_if_any(Block(&stmt + 1, &block.back() + 1), scene, out);
        break;
      }
    }
    cut(scene, out);
    return std::move(out.done);
  }

  void run(const Stmt& stmt, const Scene& scene, Output& out) {
    const Loc& loc = stmt.loc();
    if (is_uniform(stmt, scene)) return once(stmt, scene, out);
    if (!has_cut(stmt, scene)) return in_each_thread(stmt, scene, out);
    if (const auto* store = stmt.as<Store>()) return run_exchange(*store, scene, out, loc);
    cut(scene, out);
    if (const auto* jump = stmt.as<Jump>()) {
      clear_flags(scene.loop.value() + (jump->leaves ? 0 : 1), scene, out, loc);
    } else if (is_call(stmt, Exit)) {
      clear_flags(0, scene, out, loc);
    } else if (stmt.as<Call>() != nullptr) {
      if (!is_any(stmt, {SyncWarp, SyncRole})) out.pending.push_back(stmt);
      cut(scene, out);
    } else if (stmt.as<Parallel>() != nullptr) {
      run_parallel(stmt, scene, out);
    } else if (const auto* role = stmt.as<Role>()) {
      run_if_any(role->body, scene.inside(stmt, role->body), out);
    } else if (const auto* tasks = stmt.as<Share>()) {
      run_tasks(*tasks, scene, out, loc);
    } else if (stmt.as<If>() != nullptr) {
      run_branch(stmt, scene, out);
    } else {
      run_loop(stmt, scene, out);
    }
  }

  /// All threads load before any stores.
  void run_exchange(const Store& store, const Scene& scene, Output& out, const Loc& loc) const {
    const auto keep = [&](const Expr& e) {
      if (!e->has_load) return e;
      Expr var = make_var("value", e.type());
      in_each_thread({Let{var, e}, loc}, scene, out);
      return var;
    };
    std::vector<Expr> index;
    for (const Expr& e : store.target->args) index.push_back(keep(e));
    const Expr value = keep(store.value);
    in_each_thread({Store{with_args(store.target, index), value}, loc}, scene, out);
  }

  void run_parallel(const Stmt& stmt, const Scene& scene, Output& out) const {
    const Parallel& loop = *stmt.as<Parallel>();
    const Loc& loc = stmt.loc();
    const ThreadRange threads = scene.place.threads;
    const LoopKind kind = loop.given ? LoopKind::Serial : LoopKind::Unordered;
    Block nest = serial_nest(loop.vars, loop.extents, loop.body, kind, loc);
    const auto in_shares = [&] {
      const Stmt own(If{scene.active(), share_of_thread(loop, scene.place, layouts_, loc)}, loc);
      return over(threads, {own}, true, loc);
    };
    if (sees_threads(stmt)) {
      if (!loop.is_tile_operation || loop.given) return out.done.push_back(in_shares());
      // All threads agree on what a tile operation names, so the first speaks for them.
      nest = {over({threads.begin, 1}, std::move(nest), true, loc)};
    }
    // Experts let a warp skip its part of a fragment.
    const auto has_holders = [&](const Buffer& b) {
      return b->scope == Scope::Fragment && layouts_().contains(b);
    };
    if (scene.flags.size() == (leave_apart_ ? 1 : 0) || has_calls(loop.body) ||
        std::ranges::none_of(storages(loop.body), has_holders)) {
      return append(out.done, nest);
    }
    const Expr is_any_absent = greatest(1 - scene.flags.back(), scene, out, loc) != 0;
    out.done.emplace_back(If{is_any_absent, {in_shares()}, std::move(nest)}, loc);
  }

  void run_tasks(const Share& tasks, const Scene& scene, Output& out, const Loc& loc) {
    Share split;
    for (const Stmt& task : tasks.body) {
      Output own;
      run(task, scene, own);
      split.body.emplace_back(Role{task.as<Role>()->threads, std::move(own.done)}, task.loc());
    }
    out.done.emplace_back(std::move(split), loc);
  }

  void run_together(const Stmt& stmt, const Scene& scene, Output& out) {
    out.done.push_back(map_blocks(
        stmt, [&](const Block& inner) { return run(inner, scene.inside(stmt, inner)); }));
  }

  void run_branch(const Stmt& stmt, const Scene& scene, Output& out) {
    const If& branch = *stmt.as<If>();
    if (!varying_.steers(stmt)) return run_together(stmt, scene, out);
    Scene takers = scene.inside(stmt, branch.then_body);
    Scene others = scene.inside(stmt, branch.else_body);
    takers.flags.push_back(add_flag("taken", branch.condition, scene, out, stmt.loc()));
    if (!branch.else_body.empty())
      others.flags.push_back(add_flag("passed", takers.flags.back() == 0, scene, out, stmt.loc()));
    run_if_any(branch.then_body, takers, out);
    run_if_any(branch.else_body, others, out);
  }

  /// If threads differ in their trips, the loop goes on while any has one left.
  void run_loop(const Stmt& stmt, const Scene& scene, Output& out) {
    if (!varying_.steers(stmt) && !(leave_apart_ && calls({stmt}, Exit)))
      return run_together(stmt, {scene.place, scene.flags}, out);
    const Loc& loc = stmt.loc();
    const auto* counted = stmt.as<For>();
    const Block& body = counted != nullptr ? counted->body : stmt.as<While>()->body;
    const Expr trips =
        counted != nullptr ? add_variable("trips", counted->extent, scene, out, loc) : Expr();
    const Expr going = add_flag("going", true, scene, out, loc);

    Scene inside = scene.inside(stmt, body);
    inside.loop = inside.flags.size();
    inside.flags.push_back(going);
    Output trip;
    const Expr in_trip =
        add_flag("in_trip", counted != nullptr ? counted->var < trips : stmt.as<While>()->condition,
                 inside, trip, loc);
    for_all({make_store(going, in_trip, loc)}, inside, trip);
    inside.flags.push_back(in_trip);
    const Expr any = greatest(in_trip, inside, trip, loc);
    trip.done.emplace_back(If{any == 0, {{Jump{true}, loc}}}, loc);
    append(trip.done, run(body, inside));
    if (counted == nullptr)
      return void(out.done.emplace_back(While{true, std::move(trip.done)}, loc));
    const Expr most =
        varying_.of(counted->extent) ? greatest(trips, scene, out, loc) : counted->extent;
    out.done.emplace_back(For{counted->var, most, std::move(trip.done)}, loc);
  }

  const Place& top_;
  LayoutSource layouts_;
  const std::set<Buffer> written_;
  const Dependence varying_;
  const bool leave_apart_;  ///< Some threads may leave the kernel while others stay.
  const Expr counter_ = make_var("thread");
};

}  // namespace

Block split_threads(const Block& body, const Context& context, LayoutSource layouts) {
  // A fragment that threads store to on their own is shared memory in all but name.
  const Dependence varying = thread_dependence(body, context.top);
  Block result = body;
  for (const Buffer& buffer : storages(body)) {
    if (buffer->scope != Scope::Fragment || !varying.of(buffer)) continue;
    result = replace_storage(
        result, buffer,
        make_scratch(buffer->name, buffer->type, Scope::Shared, buffer->extents(), buffer->loc));
  }
  return Splitter(result, context, layouts).split(result);
}

}  // namespace tilewright::cpu
