// ptxas serialises every wgmma of a kernel if one is pending across a branch, so a wait only sinks
// through straight-line code.
#include "gpu/sink_waits.h"

#include "gpu/pipelines.h"

namespace tilewright {
namespace {

class Sinker {
 public:
  Block run(const Block& block) && {
    for (const Stmt& stmt : block) {
      const auto* gemm = stmt.as<Gemm>();
      if (gemm != nullptr && gemm->plan.unit == GemmPlan::Wgmma && !gemm->plan.promote &&
          !gemm->async) {
        issue(*gemm, stmt.loc());
      } else if (gemm != nullptr && gemm->async) {
        wait();
        result_.emplace_back(keep_registers(*gemm), stmt.loc());
      } else if (is_release(stmt) && !pending_.empty()) {
        releases_.push_back(stmt);
      } else {
        if (!can_overlap(stmt)) wait();
        result_.push_back(is_collective(stmt) ? stmt : map_blocks(stmt, [](const Block& inner) {
          return Sinker().run(inner);
        }));
      }
    }
    wait();
    return std::move(result_);
  }

 private:
  void issue(Gemm gemm, const Loc& loc) {
    // Instructions of one shape may follow each other onto one accumulator.
    const auto disturbs = [&](const Stmt& earlier) {
      const Gemm& other = *earlier.as<Gemm>();
      const Buffer& sum = storage(other.c.buffer());
      return sum == storage(gemm.c.buffer())
                 ? other.plan.n != gemm.plan.n || is_const(gemm.clear, 1)
                 : effects({earlier}).conflicts_with(effects({{gemm, loc}}));
    };
    if (std::ranges::any_of(pending_, disturbs)) wait();
    gemm.async = true;
    pending_.emplace_back(keep_registers(std::move(gemm)), loc);
    result_.push_back(pending_.back());
  }

  /// Otherwise ptxas starts it in new registers while the old ones are still being read, and
  /// spills.
  Gemm keep_registers(Gemm gemm) {
    gemm.in_place = !accumulators_.insert(storage(gemm.c.buffer())).second;
    return gemm;
  }

  bool can_overlap(const Stmt& stmt) const {
    if (stmt.as<Allocate>() != nullptr || is_call(stmt, Intrinsic::Assume)) return true;
    // The producer might need the slots that are held back.
    if (is_await(stmt) && releases_.empty()) return true;
    const auto is_straight = [](const Stmt& s) {
      return s.as<Let>() != nullptr || s.as<Store>() != nullptr;
    };
    const auto* loop = stmt.as<Parallel>();
    if (loop != nullptr ? !std::ranges::all_of(loop->body, is_straight) : !is_straight(stmt))
      return false;
    const Effects touched = effects({stmt});
    const auto in_memory = [](const Buffer& buffer) { return buffer->in_memory(); };
    return std::ranges::none_of(touched.writes, in_memory) &&
           std::ranges::none_of(touched.reads, in_memory) &&
           !touched.conflicts_with(effects(pending_));
  }

  void wait() {
    if (pending_.empty()) return;
    std::vector<Expr> args{0};
    for (const Stmt& stmt : pending_) {
      const Expr& sum = stmt.as<Gemm>()->c.corner;
      if (std::ranges::none_of(args, [&](const Expr& arg) { return same(arg, sum); }))
        args.push_back(sum);
    }
    result_.push_back(make_call(Intrinsic::GemmWait, std::move(args), pending_.back().loc()));
    append(result_, std::exchange(releases_, {}));
    pending_.clear();
  }

  Block result_;
  Block pending_;
  Block releases_;
  std::set<Buffer> accumulators_;
};

}  // namespace

Block sink_waits(const Block& body) { return Sinker().run(body); }

}  // namespace tilewright
