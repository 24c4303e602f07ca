#include "gpu/pipelines.h"
#include "passes/simplify.h"
#include "support/check.h"

namespace tilewright {
namespace {

class Rotator {
 public:
  Rotator(const Block& body, const Context& context)
      : streams_(find_streams(body, Loader::Self, context)), context_(context) {}

  Block run(const Block& block) {
    Block result;
    for (const Stmt& stmt : block) {
      const auto* loop = stmt.as<For>();
      if (const Replacement rotated = loop != nullptr ? rotate(*loop, stmt.loc()) : std::nullopt) {
        append(result, *rotated);
      } else {
        result.push_back(map_blocks(stmt, [&](const Block& inner) { return run(inner); }));
      }
    }
    return result;
  }

 private:
  /// The loads of a trip with the bindings and branches around them, and the trip without them.
  struct Halves {
    Block ahead;
    Block rest;
  };

  Halves split(const Block& block, const std::set<const StmtNode*>& loads,
               const Dependence& unknown) {
    Halves halves;
    for (const Stmt& stmt : block) {
      const auto* let = stmt.as<Let>();
      const auto* branch = stmt.as<If>();
      if (loads.contains(stmt.get())) {
        Parallel load = *stmt.as<Parallel>();
        load.completion = Completion::CopyGroup;
        halves.ahead.emplace_back(std::move(load), stmt.loc());
      } else if (branch != nullptr && !unknown.steers(stmt)) {
        const Halves one = split(branch->then_body, loads, unknown);
        const Halves other = split(branch->else_body, loads, unknown);
        halves.ahead.emplace_back(If{branch->condition, one.ahead, other.ahead}, stmt.loc());
        halves.rest.emplace_back(If{branch->condition, one.rest, other.rest}, stmt.loc());
      } else {
        if (let != nullptr && !unknown.of(let->var)) halves.ahead.push_back(stmt);
        append(halves.rest, run({stmt}));
      }
    }
    return halves;
  }

  /// Whether only branches stand between the loop's body and `block`.
  static bool runs_once(const Block& body, const Block* block) {
    return &body == block || std::ranges::any_of(body, [&](const Stmt& stmt) {
      const auto* branch = stmt.as<If>();
      return branch != nullptr &&
             (runs_once(branch->then_body, block) || runs_once(branch->else_body, block));
    });
  }

  Replacement rotate(const For& loop, const Loc& loc) {
    if (loop.stages < 2 || jumps_out(loop.body) || loop.extent->has_load ||
        calls(loop.body, Intrinsic::AwaitPrevious)) {
      return std::nullopt;
    }
    std::set<const StmtNode*> loads;
    std::vector<Versions*> rings;
    for (const Stream& stream : streams_) {
      const auto is_here = [&](const Episode& e) { return e.pipeline == &loop; };
      const auto episode = std::ranges::find_if(stream.episodes, is_here);
      if (std::ranges::count_if(stream.episodes, is_here) != 1 ||
          !runs_once(loop.body, episode->block))
        continue;
      for (const size_t position : episode->loads) loads.insert((*episode->block)[position].get());
      rings.push_back(
          &versions_.try_emplace(stream.buffer, stream.buffer, stream.stages(), Ordering::Always)
               .first->second);
    }
    if (loads.empty()) return std::nullopt;
    Halves halves = split(loop.body, loads, unforeseeable(loop, context_));
    halves.ahead = remove_dead_code(halves.ahead);
    context_.choose(loc, Form::RotatedPipeline);
    const auto on_slot = [&](Block block, const Expr& trip) {
      for (Stmt& stmt : block) {
        for (Versions* ring : rings) stmt = ring->apply(stmt, trip % loop.stages);
      }
      return block;
    };
    const auto start = [&](const Expr& trip) {
      const Block copies = on_slot(substitute(halves.ahead, {{loop.var, trip}}), trip);
      return Block{{If{trip < loop.extent, copies}, loc},
                   make_call(Intrinsic::CopyCommit, {}, loc)};
    };
    const Expr early = make_var("early", loop.var.type());
    Block trip{make_call(Intrinsic::CopyWait, {loop.stages - 2}, loc)};
    append(trip, start(loop.var + (loop.stages - 1)));
    append(trip, on_slot(halves.rest, loop.var));
    return Block{{For{early, loop.stages - 1, start(early), LoopKind::Unrolled}, loc},
                 {For{loop.var, loop.extent, std::move(trip), LoopKind::Rolled, loop.stages}, loc},
                 make_call(Intrinsic::CopiesLanded, {}, loc)};
  }

  const std::vector<Stream> streams_;
  const Context& context_;
  std::map<Buffer, Versions> versions_;
};

/// Of the copies from global memory in a trip, other than in its inner loops.
void remark_on_late_loads(const Block& trip, const Context& context) {
  for (const Stmt& stmt : trip) {
    if (stmt.as<If>() != nullptr)
      for_each_block(stmt, [&](const Block& side) { remark_on_late_loads(side, context); });
    const auto* loop = stmt.as<Parallel>();
    if (loop == nullptr || loop->completion != Completion::InOrder) continue;
    const std::vector<Access> all = accesses({stmt});
    const auto is_global = [](const Access& a) { return a.buffer()->scope == Scope::Global; };
    if (std::ranges::none_of(all, is_global) || !all.back().writes || is_global(all.back()))
      continue;
    const Buffer& tile = all.back().buffer();
    if (tile->scope == Scope::Shared) {
      context.remark(stmt.loc(),
                     format("`{}` is not loaded ahead: the load depends on what the loop computes, "
                            "or the tile is also written elsewhere or outlives the trip",
                            tile->name));
    } else if (loop->is_tile_operation && tile->rank() > 1 && contains<Gemm>(trip)) {
      context.remark(stmt.loc(),
                     format("`{}` is not loaded ahead: only shared tiles are", tile->name));
    }
  }
}

}  // namespace

Block rotate_pipelines(const Block& body, const Context& context) {
  Block result = Rotator(body, context).run(body);
  walk(result, [&](const Stmt& stmt) {
    const auto* loop = stmt.as<For>();
    if (loop != nullptr && loop->stages > 1) remark_on_late_loads(loop->body, context);
  });
  return result;
}

}  // namespace tilewright
