#include "passes/units.h"

#include "passes/npu_memories.h"
#include "passes/simplify.h"
#include "passes/tile_rewrites.h"
#include "support/check.h"

namespace tilewright {
namespace {

using enum Intrinsic;

std::string unit_name(int unit) {
  return unit == kCubeUnit.begin ? "the cube unit"
                                 : format("vector unit {}", unit - kVectorUnits.begin);
}

/// The same statements on other variables and buffers.
Block with_new_names(const Block& body) {
  std::vector<Binding> vars;
  const auto renamed = [&](const Expr& var) {
    return var.defined() ? vars.emplace_back(Binding{var, make_var(var->name, var.type())}).value
                         : var;
  };
  Block result = rewrite(body, [&](const Stmt& stmt) {
    StmtNode node = *stmt.get();
    std::visit(
        Overloaded{[&](Let& s) { s.var = renamed(s.var); }, [&](For& s) { s.var = renamed(s.var); },
                   [&](Call& s) { s.result = renamed(s.result); },
                   [&](Parallel& s) { std::ranges::transform(s.vars, s.vars.begin(), renamed); },
                   [](auto&) {}},
        node.kind);
    return std::visit([&](auto& kind) { return Block{{std::move(kind), stmt.loc()}}; }, node.kind);
  });
  for (const Buffer& buffer : storages(result)) {
    if (buffer->scope != Scope::Global)
      result = replace_storage(result, buffer, std::make_shared<BufferNode>(*buffer));
  }
  return substitute(result, vars);
}

/// What one unit does, with all its fragments allocated at the start.
Block part_of(const Launch& kernel, int unit, const Place& top) {
  const Block own = rewrite(kernel.body, [&](const Stmt& stmt) -> Replacement {
    if (const auto* scope = stmt.as<Role>())
      return scope->threads.contains({unit, 1}) ? scope->body : Block{};
    const auto* allocate = stmt.as<Allocate>();
    const bool is_dropped = allocate != nullptr ? allocate->buffer->scope == Scope::Fragment
                                                : is_call(stmt, SyncThreads);
    return is_dropped ? Replacement(Block{}) : std::nullopt;
  });
  const Block live =
      remove_dead_code(simplify(substitute(with_new_names(own), {{kernel.thread, unit}}), top));
  Block part;
  for (const Buffer& buffer : storages(live)) {
    if (buffer->scope == Scope::Fragment) part.emplace_back(Allocate{buffer}, buffer->loc);
  }
  append(part, live);
  return part;
}

/// Whether it changes a variable that was there before it. Every thread has a copy of those.
bool changes_variables(const Stmt& stmt) {
  const std::set<const void*> own = bound_in({stmt});
  return std::ranges::any_of(effects({stmt}).writes, [&](const Buffer& b) {
    return b->scope == Scope::Local && !own.contains(b.get());
  });
}

bool shows(const Stmt& stmt) {
  if (const auto* store = stmt.as<Store>()) return store->target->buffer->scope != Scope::Local;
  return stmt.as<Call>() != nullptr && !is_any(stmt, {Assume, Assert, SetFlag, WaitFlag});
}

Stmt in_one_thread(Block body, const Loc& loc) {
  return {Parallel{{make_var("i")}, {1}, std::move(body)}, loc};
}

/// All threads of a unit follow its control flow and compute its scalars, but only one acts.
Block act_once(const Block& block) {
  const auto needs_all = [](const Stmt& s) {
    return is_collective(s) || is_any(s, {SetFlag, WaitFlag});
  };
  Block result;
  for (const Stmt& stmt : block) {
    const Loc& loc = stmt.loc();
    const auto* loop = stmt.as<Parallel>();
    const auto* call = stmt.as<Call>();
    if (loop != nullptr && changes_variables(stmt)) {
      append(result,
             act_once(serial_nest(loop->vars, loop->extents, loop->body, LoopKind::Serial, loc)));
    } else if (is_collective(stmt) || (!any_stmt({stmt}, shows) && !contains<Parallel>({stmt}))) {
      result.push_back(stmt);
    } else if (call != nullptr && call->result.defined()) {
      Call own = *call;
      own.result = make_var("old", call->result.type());
      const Expr told =
          make_load(make_scratch("told", own.result.type(), Scope::Shared, {1}, loc), {0});
      append(result, {in_one_thread({{own, loc}, make_store(told, own.result, loc)}, loc),
                      {Let{call->result, told}, loc}});
    } else if (any_stmt({stmt}, needs_all) || jumps_out({stmt}) || changes_variables(stmt)) {
      result.push_back(map_blocks(stmt, act_once));
    } else {
      result.push_back(in_one_thread({stmt}, loc));
    }
  }
  return result;
}

/// A semaphore for each flag, direction and vector unit.
class Flags {
 public:
  explicit Flags(const Launch& kernel) : thread_(kernel.thread) {
    BufferNode node =
        *make_buffer("flags", i32, Scope::Shared, {2, kVectorUnits.count, kFlags}, kernel.loc);
    node.ordering = Ordering::Protocol;
    counts_ = std::make_shared<BufferNode>(std::move(node));
  }

  Block reset(const Loc& loc) const {
    const Stmt sync = make_call(SyncThreads, {}, loc);
    const auto zero = [&](const std::vector<Expr>& at) {
      return make_store(make_address(counts_, at), 0, loc);
    };
    return {loop_over(counts_, zero), sync};
  }

  Block lower(const Block& body, int unit, ThreadRange threads) const {
    const bool is_cube = unit == kCubeUnit.begin;
    return rewrite(body, [&](const Stmt& stmt) -> Replacement {
      if (!is_any(stmt, {SetFlag, WaitFlag})) return std::nullopt;
      const Loc& loc = stmt.loc();
      const bool sets = is_call(stmt, SetFlag);
      Block calls;
      for (int vector = kVectorUnits.begin; vector < kVectorUnits.end(); ++vector) {
        if (!is_cube && vector != unit) continue;
        const Expr count = make_address(
            counts_,
            {sets == is_cube ? 0 : 1, vector - kVectorUnits.begin, stmt.as<Call>()->args[0]});
        calls.emplace_back(
            Call{sets ? Post : Take, {count}, {}, unit_name(is_cube ? vector : kCubeUnit.begin)},
            loc);
      }
      if (threads.count == 1) return calls;
      const Stmt first(If{thread_ == threads.begin, calls}, loc);
      const Stmt sync = make_call(SyncRole, {}, loc);
      return sets ? Block{sync, first} : Block{first, sync};
    });
  }

 private:
  Expr thread_;
  Buffer counts_;
};

}  // namespace

void separate_units(Launch& kernel, UnitThreads threads, const Context& context) {
  const auto has_scope = [&](int unit) {
    return any_stmt(kernel.body, [&](const Stmt& stmt) {
      return stmt.as<Role>() != nullptr && stmt.as<Role>()->threads.contains({unit, 1});
    });
  };
  const bool has_scopes = contains<Role>(kernel.body);
  const Flags flags(kernel);
  Block roles;
  kernel.threads = 0;
  for (int unit = 0; unit < kVectorUnits.end(); ++unit) {
    if (has_scopes ? !has_scope(unit) : unit != kCubeUnit.begin) continue;
    const ThreadRange own{kernel.threads, unit == kCubeUnit.begin ? threads.cube : threads.vector};
    const Block part = part_of(kernel, unit, context.top);
    remark_on_npu_memories(part, context);
    roles.emplace_back(Role{own, flags.lower(own.count > 1 ? act_once(part) : part, unit, own)},
                       kernel.loc);
    if (has_scopes) kernel.units.push_back({unit_name(unit), own});
    kernel.threads = own.end();
  }
  kernel.body = calls(roles, Post) || calls(roles, Take) ? flags.reset(kernel.loc) : Block{};
  append(kernel.body, roles.size() == 1 ? roles[0].as<Role>()->body : roles);
}

void share_blocks(Launch& kernel, int most) {
  const Loc& loc = kernel.loc;
  const Expr all = kernel.grid[0];
  const Expr index = std::exchange(kernel.block[0], make_var("block"));
  kernel.grid[0] = simplify(min(all, most));
  const Expr round = make_var("round");
  Block trip{{Let{index, round * most + kernel.block[0], true}, loc},
             make_call(Assume, {index >= 0 && index < all}, loc)};
  append(trip, kernel.body);
  if (!kernel.units.empty()) trip.push_back(make_call(SyncThreads, {}, loc));
  kernel.body = {{For{round, ceil_div(all - kernel.block[0], most), std::move(trip)}, loc}};
}

}  // namespace tilewright
