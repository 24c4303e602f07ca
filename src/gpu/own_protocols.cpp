#include "gpu/own_protocols.h"

#include "support/check.h"

namespace tilewright {
namespace {

using enum Intrinsic;

bool sets_budget(const Stmt& stmt) { return is_any(stmt, {GrowRegisters, ShrinkRegisters}); }

/// Elsewhere, programs use these calls to advise a producer that the compiler makes.
bool can_set_budget(const Place& place, const Launch& kernel) {
  return place.threads.whole(kWarpgroupSize) && place.threads.count < kernel.threads &&
         kernel.threads % kWarpgroupSize == 0;
}

/// On a GPU, warps that ask for more than the others give up wait for ever, with no message.
void check_budgets(const Launch& kernel, const Context& context) {
  const int entry = Gpu::registers(kernel.threads * kernel.min_blocks);
  std::vector<int64_t> budgets(kernel.threads / kWarpgroupSize, entry);
  Loc last = kernel.loc;
  walk(kernel.body, context.top, [&](const Stmt& stmt, const Place& place) {
    if (!sets_budget(stmt)) return;
    const int64_t budget = constant(stmt.as<Call>()->args[0]);
    std::fill_n(budgets.begin() + place.threads.begin / kWarpgroupSize,
                place.threads.count / kWarpgroupSize, budget);
    if (is_call(stmt, GrowRegisters)) last = stmt.loc();
  });
  int64_t total = 0;
  for (const int64_t budget : budgets) total += budget * kWarpgroupSize;
  if (total <= int64_t{entry} * kernel.threads) return;
  throw CompileError(last,
                     format("the roles ask for {} registers, but the block starts with {}, {} "
                            "for each thread, so this would wait for ever",
                            total, entry * kernel.threads, entry));
}

}  // namespace

bool sees_geometry(const Launch& kernel, std::string_view foreign_source) {
  const auto mentions = [&](std::string_view word) {
    return foreign_source.find(word) != std::string_view::npos;
  };
  const auto is_builtin = [](const Stmt& stmt) {
    return is_call(stmt, Foreign) && stmt.as<Call>()->text.starts_with("__sync");
  };
  constexpr std::array kWords{"blockIdx", "gridDim", "blockDim", "ctaid",
                              "__sync",   "bar.",    "barrier",  "wgmma"};
  return (calls(kernel.body, Foreign) && std::ranges::any_of(kWords, mentions)) ||
         any_stmt(kernel.body, is_builtin);
}

bool counts_copy_groups(const Block& body) {
  return any_stmt(body, [](const Stmt& stmt) {
    return is_any(stmt, {CopyAsync, CopyCommit, CopyWait, CopyArrive});
  });
}

bool is_scheduled_by_hand(const Launch& kernel) {
  return kernel.cluster_size() > 1 || counts_copy_groups(kernel.body) ||
         any_stmt(kernel.body, [](const Stmt& stmt) {
           const auto* gemm = stmt.as<Gemm>();
           const auto* loop = stmt.as<Parallel>();
           return (gemm != nullptr && gemm->async) ||
                  (loop != nullptr && loop->completion != Completion::InOrder) ||
                  is_any(stmt, {BarrierInit, BarrierSignal, ClusterArrive, GemmWait}) ||
                  (stmt.as<Role>() != nullptr && any_stmt({stmt}, sets_budget));
         });
}

void fit_instructions(Launch& kernel, const Context& context) {
  const Gpu gpu = context.gpu;
  const auto refuse = [&](std::string_view what, const Loc& loc) {
    throw CompileError(loc, format("{} needs sm_90, and the target is sm_{}", what, gpu.sm));
  };
  if (gpu.sm < 90 && kernel.cluster_size() > 1) refuse("a cluster", kernel.loc);
  kernel.dependent &= gpu.sm >= 90;

  kernel.body =
      rewrite(kernel.body, context.top, [&](const Stmt& stmt, const Place& place) -> Replacement {
        if (gpu.sm < 90 &&
            is_any(stmt, {BarrierExpect, BarrierAddBytes, RemoteArrive, RemoteLoad, RemoteStore,
                          RemoteSend, ClusterArrive, ClusterWait, StoreMatrix})) {
          refuse(format("`{}`", info(stmt.as<Call>()->intrinsic).name), stmt.loc());
        }
        const bool is_idle =
            (gpu.sm < 90 && is_any(stmt, {FenceBarrierInit, AwaitPrevious, AllowNext})) ||
            (!gpu.is_hopper() &&
             is_any(stmt, {FenceProxy, GemmWait, WgmmaFence, WgmmaCommit, TmaCommit, TmaWait,
                           TmaWaitRead, GrowRegisters, ShrinkRegisters})) ||
            (sets_budget(stmt) && !can_set_budget(place, kernel));
        return is_idle ? Replacement(Block{}) : std::nullopt;
      });

  if (!any_stmt(kernel.body, sets_budget)) return;
  // ptxas knows what a thread starts with only from the launch bounds.
  kernel.min_blocks = std::max(kernel.min_blocks, 1);
  if (!context.audits) check_budgets(kernel, context);
}

}  // namespace tilewright
