#include "lang/ring.h"

#include "support/check.h"

namespace tilewright {
namespace {

constexpr int kLanes = 32;
constexpr int kMostStages = 64;

Expr lap(const RingBarriers& ring, const Expr& turn) { return turn / ring.full->shape[0]; }

}  // namespace

RingBarriers RingBarriers::allocate(Builder& builder, int stages, int writers, int readers,
                                    const Loc& loc) {
  if (stages < 1 || stages > kMostStages)
    throw CompileError(loc, format("a ring has 1 to {} stages, not {}", kMostStages, stages));
  if (readers < 1 || readers % kLanes != 0)
    throw CompileError(loc, format("a ring is read by whole warps, not by {} threads", readers));
  return {builder.allocate_barriers("full", std::vector<int64_t>(stages, writers), loc),
          builder.allocate_barriers("empty", std::vector<int64_t>(stages, readers / kLanes), loc)};
}

Expr RingBarriers::slot(const Expr& turn) const { return turn % full->shape[0]; }

Expr RingBarriers::barrier(const Expr& turn) const { return make_load(full, {slot(turn)}); }

Expr RingBarriers::acquire(Builder& builder, const Expr& turn, const Loc& loc) const {
  Expr at = builder.bind("slot", slot(turn), loc);
  builder.instruct(Intrinsic::BarrierWait, {make_load(empty, {at}), lap(*this, turn) + 1}, loc);
  return at;
}

Expr RingBarriers::wait(Builder& builder, const Expr& turn, const Loc& loc) const {
  Expr at = builder.bind("slot", slot(turn), loc);
  builder.instruct(Intrinsic::BarrierWait, {make_load(full, {at}), lap(*this, turn)}, loc);
  return at;
}

Expr RingBarriers::is_ready(Builder& builder, const Expr& turn, const Loc& loc) const {
  return builder.instruct(Intrinsic::BarrierTest, {barrier(turn), lap(*this, turn)}, loc);
}

void RingBarriers::commit(Builder& builder, const Expr& turn, const Loc& loc) const {
  builder.instruct(Intrinsic::BarrierArrive, {barrier(turn)}, loc);
}

/// One lane speaks for its warp.
void RingBarriers::release(Builder& builder, const Expr& turn, const Expr& rank,
                           const Loc& loc) const {
  const Expr freed = make_load(empty, {slot(turn)});
  builder.sync_warp(-1, loc);
  builder.open_if(builder.linear_thread_index(loc) % kLanes == 0, loc);
  rank.defined() ? builder.instruct(Intrinsic::RemoteArrive, {freed, rank}, loc)
                 : builder.instruct(Intrinsic::BarrierArrive, {freed}, loc);
  builder.close();
}

/// A lane for each block.
void RingBarriers::release_in_cluster(Builder& builder, const Expr& turn, const Loc& loc) const {
  const Expr lane = builder.linear_thread_index(loc) % kLanes;
  builder.sync_warp(-1, loc);
  builder.open_if(lane < builder.cluster_size(loc), loc);
  builder.instruct(Intrinsic::RemoteArrive, {make_load(empty, {slot(turn)}), lane}, loc);
  builder.close();
}

}  // namespace tilewright
