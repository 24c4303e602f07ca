#include "lang/ascend/rules.h"

#include <algorithm>

#include "ir/program.h"
#include "ir/walk.h"
#include "support/check.h"

namespace tilewright {
namespace {

using enum Intrinsic;

/// The statements of `block` that a unit of this kind runs. With no kind, those that all run.
Block run_by(const Block& block, std::optional<ThreadRange> units) {
  return rewrite(block, [&](const Stmt& stmt) {
    const auto* scope = stmt.as<Role>();
    return scope != nullptr && scope->threads != units ? Replacement(Block{}) : std::nullopt;
  });
}

void check_reads(const Block& body, ThreadRange units) {
  const Block own = run_by(body, units);
  const std::set<Buffer> by_any = effects(body).writes;
  const std::set<Buffer> by_them = effects(own).writes;
  walk(own, [&](const Stmt& stmt) {
    for_each_own_access(stmt, [&](const Access& access) {
      const Buffer& buffer = storage(access.buffer());
      if (buffer->scope == Scope::Global || by_them.contains(buffer) || !by_any.contains(buffer))
        return;
      throw CompileError(
          stmt.loc(),
          format("`{}` is read in one kind of scope, but written only in the other", buffer->name))
          .note(buffer->loc, format("each unit has a `{}` of its own", buffer->name))
          .hint("the cube and the vector units exchange data through a global tensor, under flags");
    });
  });
}

}  // namespace

void refuse_threads(std::string_view what, const Loc& loc) {
  throw CompileError(loc, format("{} needs threads, and a launch with `is_npu` has none", what));
}

void check_npu_statements(const Block& body) {
  walk(body, [](const Stmt& stmt) {
    const auto* call = stmt.as<Call>();
    const auto* loop = stmt.as<Parallel>();
    if (call != nullptr && info(call->intrinsic).operands != "avc" &&
        !is_any(stmt, {Assume, Assert, Print, SyncThreads, SetFlag, WaitFlag})) {
      refuse_threads(format("`{}`", info(call->intrinsic).name), stmt.loc());
    }
    if (loop != nullptr && (loop->given || loop->completion != Completion::InOrder))
      refuse_threads(loop->given ? "a loop's layout" : "an asynchronous copy", stmt.loc());
    if (stmt.as<Gemm>() != nullptr && stmt.as<Gemm>()->async)
      refuse_threads("an asynchronous gemm", stmt.loc());
  });
}

void check_units(const Block& body) {
  const auto is_vector = [](const Stmt& s) {
    return s.as<Role>() != nullptr && s.as<Role>()->threads == kVectorUnits;
  };
  if (!any_stmt(body, is_vector)) return;
  walk(run_by(body, {}), [](const Stmt& stmt) {
    for_each_own_access(stmt, [&](const Access& access) {
      if (!access.writes || access.buffer()->scope != Scope::Global) return;
      throw CompileError(stmt.loc(),
                         format("`{}` is written outside the scopes, which every unit would do",
                                access.buffer()->name))
          .hint(R"(move this into `T.Scope("Cube")` or `T.Scope("Vector")`)");
    });
  });
  for (const ThreadRange units : {kCubeUnit, kVectorUnits}) check_reads(body, units);
}

}  // namespace tilewright
