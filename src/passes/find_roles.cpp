#include "expr/tabulate.h"
#include "passes/roles.h"
#include "support/check.h"

namespace tilewright {
namespace {

/// The runs of consecutive threads for which `taken` is `value`.
std::vector<ThreadRange> runs_of(const Table& taken, int64_t value, int first) {
  std::vector<ThreadRange> runs;
  for (int i = 0; i < std::ssize(taken); ++i) {
    if (taken[i] != value) continue;
    if (runs.empty() || runs.back().end() != first + i) runs.push_back({first + i, 0});
    ++runs.back().count;
  }
  return runs;
}

bool uses_shared(const Block& block) {
  return std::ranges::any_of(storages(block),
                             [](const Buffer& b) { return b->scope == Scope::Shared; });
}

void split_conjunction(const Expr& e, const Expr& thread, Expr& on_thread, Expr& rest) {
  if (e->op == Op::And) {
    for (const Expr& arg : e->args) split_conjunction(arg, thread, on_thread, rest);
  } else {
    Expr& side = uses(e, thread) ? on_thread : rest;
    side = side && e;
  }
}

/// The condition under which a thread goes on after this statement, if not all of them do.
std::optional<Expr> staying(const Stmt& stmt, const Expr& thread) {
  const auto* branch = stmt.as<If>();
  if (branch == nullptr || !uses(branch->condition, thread)) return std::nullopt;
  const auto leaves = [](const Block& side) {
    return !side.empty() &&
           (is_call(side.back(), Intrinsic::Exit) || side.back().as<Jump>() != nullptr);
  };
  if (leaves(branch->then_body)) return !branch->condition;
  if (leaves(branch->else_body)) return branch->condition;
  return std::nullopt;
}

class RoleFinder {
 public:
  explicit RoleFinder(Expr thread) : thread_(std::move(thread)) {}

  Block run(const Block& block, ThreadRange threads) const {
    Block result;
    for (const Stmt& stmt : block) {
      if (const auto roles = as_roles(stmt, threads)) {
        append(result, *roles);
      } else if (is_collective(stmt)) {
        check_agreed(stmt, threads);
        result.push_back(stmt);
      } else {
        if (const auto* loop = stmt.as<For>(); loop != nullptr && any_stmt({stmt}, is_collective))
          check_agreed(loop->extent, threads, stmt.loc());
        result.push_back(map_blocks(stmt, [&](const Block& inner) { return run(inner, threads); }));
      }
      // Once some threads have left, the collective operations belong to those that stay.
      if (const std::optional<Expr> stays = staying(stmt, thread_)) {
        const Block rest(&stmt + 1, &block.back() + 1);
        if (!any_stmt(rest, is_collective)) continue;
        append(result, run({{If{*stays, rest}, stmt.loc()}}, threads));
        break;
      }
    }
    return result;
  }

 private:
  Replacement as_roles(const Stmt& stmt, ThreadRange threads) const {
    const auto* branch = stmt.as<If>();
    if (branch == nullptr || !uses(branch->condition, thread_)) return std::nullopt;
    const bool collective = any_stmt({stmt}, is_collective);
    const bool sets_budget =
        calls({stmt}, Intrinsic::GrowRegisters) || calls({stmt}, Intrinsic::ShrinkRegisters);
    if (!collective && !sets_budget && !uses_shared({stmt})) return std::nullopt;

    Expr on_thread = true;
    Expr rest = true;
    split_conjunction(branch->condition, thread_, on_thread, rest);
    if (collective && !is_const(rest, 1) && !rest->has_load) {
      const Stmt inner(If{on_thread, branch->then_body, branch->else_body}, stmt.loc());
      return run({{If{rest, {inner}, branch->else_body}, stmt.loc()}}, threads);
    }
    if (collective && rest->has_load && !on_thread->has_load && branch->else_body.empty()) {
      const Stmt inner(If{rest, branch->then_body}, stmt.loc());
      return run({{If{on_thread, {inner}}, stmt.loc()}}, threads);
    }
    const auto taken = tabulate(branch->condition, {{thread_, threads.count, threads.begin}});
    if (!taken) {
      if (collective) refuse(stmt);
      return std::nullopt;
    }
    Block roles;
    for (const Block* side : {&branch->then_body, &branch->else_body}) {
      const auto runs = runs_of(*taken, side == &branch->then_body ? 1 : 0, threads.begin);
      if (side->empty() || runs.empty()) continue;
      if (runs.size() > 1 && any_stmt(*side, is_collective)) refuse(stmt);
      if (!collective && (runs.size() > 1 || !runs[0].whole(kWarpSize))) return std::nullopt;
      if (runs.size() > 1) {
        const Expr condition = side == &branch->then_body ? branch->condition : !branch->condition;
        roles.emplace_back(If{condition, *side}, stmt.loc());
      } else {
        roles.emplace_back(Role{runs[0], run(*side, runs[0])}, stmt.loc());
      }
    }
    return roles;
  }

  /// Otherwise each thread would do its share of another region.
  void check_agreed(const Expr& e, ThreadRange threads, const Loc& loc) const {
    if (!is_index(e.type()) || threads.count == 1) return;
    Linear by_thread = read_linear(e);
    std::erase_if(by_thread.terms, [&](const Term& term) { return !uses(term.atom, thread_); });
    const auto values = tabulate(by_thread.build(i64), {{thread_, threads.count, threads.begin}});
    if (!values || std::ranges::min(*values) == std::ranges::max(*values)) return;
    throw CompileError(loc,
                       format("all {} threads share this operation, but `{}` differs between them",
                              threads.count, e.str()))
        .hint(
            "to give each thread or warp a region of its own, use a serial loop or a local buffer");
  }

  void check_agreed(const Stmt& collective, ThreadRange threads) const {
    const auto check = [&](const Expr& e) { check_agreed(e, threads, collective.loc()); };
    const auto* loop = collective.as<Parallel>();
    if (loop != nullptr) std::ranges::for_each(loop->extents, check);
    if (loop != nullptr && !loop->is_tile_operation) return;
    for (const Access& access : accesses({collective})) {
      if (access.buffer()->scope != Scope::Local)
        std::ranges::for_each(access.element->args, check);
    }
  }

  [[noreturn]] static void refuse(const Stmt& branch) {
    throw CompileError(branch.loc(),
                       format("`{}` differs between threads, but guards a collective operation",
                              branch.as<If>()->condition.str()))
        .hint(
            "only a fixed range of threads, such as `thread < 128`, can run one apart from the "
            "rest");
  }

  Expr thread_;
};

}  // namespace

Block find_roles(const Block& body, const Context& context) {
  Block result = RoleFinder(context.top.thread).run(body, context.top.threads);
  check_departures(result, context);
  walk(result, [&](const Stmt& stmt) {
    if (stmt.as<Role>() != nullptr) context.choose(stmt.loc(), Form::Role);
  });
  return result;
}

}  // namespace tilewright
