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

class RoleFinder {
 public:
  explicit RoleFinder(Expr thread) : thread_(std::move(thread)) {}

  Block run(const Block& block, ThreadRange threads) const {
    Block result;
    for (const Stmt& stmt : block) {
      if (const auto roles = as_roles(stmt, threads)) {
        append(result, *roles);
      } else if (is_collective(stmt)) {
        result.push_back(stmt);
      } else {
        result.push_back(map_blocks(stmt, [&](const Block& inner) { return run(inner, threads); }));
      }
    }
    return result;
  }

 private:
  Replacement as_roles(const Stmt& stmt, ThreadRange threads) const {
    const auto* branch = stmt.as<If>();
    if (branch == nullptr || !uses(branch->condition, thread_)) return std::nullopt;
    const bool collective = any_stmt({stmt}, is_collective);
    if (!collective && !uses_shared({stmt})) return std::nullopt;

    Expr on_thread = true;
    Expr rest = true;
    split_conjunction(branch->condition, thread_, on_thread, rest);
    if (collective && !is_const(rest, 1) && !rest->has_load) {
      const Stmt inner(If{on_thread, branch->then_body, branch->else_body}, stmt.loc());
      return run({{If{rest, {inner}, branch->else_body}, stmt.loc()}}, threads);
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
  walk(result, [&](const Stmt& stmt) {
    if (stmt.as<Role>() != nullptr) context.choose(stmt.loc(), Form::Role);
  });
  return result;
}

}  // namespace tilewright
