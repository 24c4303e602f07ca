#include "sim/clusters.h"

#include <algorithm>
#include <utility>

#include "support/check.h"

namespace tilewright::sim {
namespace {

/// Warps that have ended count as having arrived.
void open_if_full(Cluster& cluster) {
  for (const auto& block : cluster.blocks) {
    for (const auto& warp : block->warps) {
      if (!warp->ended && warp->cluster_arrivals == cluster.phase) return;
    }
  }
  ++cluster.phase;
  cluster.completed = cluster.gathering;
}

}  // namespace

void arrive_in_cluster(Warp& warp) {
  if (warp.active != warp.live) {
    warp.fail(Check::Divergence, first_lane(warp.live & ~warp.active),
              "the cluster's barrier is reached by only some threads of a warp");
  }
  if (std::exchange(warp.awaits_cluster, true))
    throw Fault(Check::Phase,
                "a warp arrives at the cluster's barrier twice, with no wait between");
  ++warp.cluster_arrivals;
  warp.block.cluster.gathering.join(publish(warp));
}

void wait_in_cluster(Warp& warp) {
  Cluster& cluster = warp.block.cluster;
  if (!warp.awaits_cluster)
    throw Fault(Check::Deadlock, "a warp waits at the cluster's barrier without having arrived");
  if (cluster.phase < warp.cluster_arrivals) open_if_full(cluster);
  if (cluster.phase < warp.cluster_arrivals) {
    warp.wait = {Wait::Cluster};
    return;
  }
  warp.awaits_cluster = false;
  subscribe(warp, cluster.completed);
}

void visit(Warp& warp, int64_t rank, FunctionRef<void()> access) {
  const auto& blocks = warp.block.cluster.blocks;
  if (rank < 0 || rank >= std::ssize(blocks))
    throw Fault(format("a cluster of {} blocks has no rank {}", blocks.size(), rank));
  ThreadBlock& host = *blocks[rank];
  if (&host != &warp.block) {
    if (host.live_warps == 0) {
      warp.report(Check::Race, first_lane(warp.active),
                  format("the shared memory of {} is used after that block has ended", host.str()));
    }
    host.visits[{warp.block.number, warp.index}] = stamp(warp, Unit::Thread, warp.active);
  }
  warp.addressed = &host;
  access();
  warp.addressed = &warp.block;
}

void visit_each(Warp& warp, Value rank, FunctionRef<void()> access) {
  warp.require_defined(rank, "a block's rank");
  const Mask all = warp.active;
  for (Mask left = all; left != 0; left &= ~warp.active) {
    const int64_t one = warp.integer(rank, first_lane(left));
    warp.active = 0;
    for_each_lane(
        left, [&](int lane) { warp.active |= warp.integer(rank, lane) == one ? 1U << lane : 0; });
    visit(warp, one, access);
  }
  warp.active = all;
}

void check_no_visitors(const ThreadBlock& block) {
  const Code& code = *block.grid.code;
  for (const auto& entry : block.visits) {
    const Stamp& use = entry.second;
    const auto knows = [&](const auto& warp) { return unordered(use, warp->known, *warp) == 0; };
    if (std::ranges::any_of(block.warps, knows) ||
        !block.grid.policy.wants(Check::Race, code.loc(use.site))) {
      continue;
    }
    const std::string message = format(
        "{} can end while thread {} of {} still uses its shared memory here (in `{}`)", block.str(),
        kLanes * use.owner + first_lane(use.lanes), block.grid.block_name(use.block), code.name);
    block.grid.policy.report(Check::Race, make_finding(Check::Race, code.loc(use.site), message)
                                              .hint("end the kernel with a cluster barrier"));
  }
}

}  // namespace tilewright::sim
