#include "gpu/widen_block.h"

namespace tilewright {
namespace {

/// Of a thread's 255 registers, what addresses and operands leave.
constexpr int64_t kMostAccumulated = 208;

/// Whether the number of threads could show in the results.
bool counts_threads(const Block& block, bool in_parallel) {
  return std::ranges::any_of(block, [&](const Stmt& stmt) {
    const auto* call = stmt.as<Call>();
    const bool is_harmless = call == nullptr || call->intrinsic == Intrinsic::Assume ||
                             call->intrinsic == Intrinsic::Assert ||
                             call->intrinsic == Intrinsic::SyncThreads ||
                             (in_parallel && info(call->intrinsic).operand(0) == 'a');
    bool found = !is_harmless;
    if (const auto* loop = stmt.as<Parallel>()) {
      std::set<Buffer> written = effects(loop->body).writes;
      walk(loop->body, [&](const Stmt& inner) {
        if (const auto* allocate = inner.as<Allocate>()) written.erase(allocate->buffer);
      });
      found |=
          std::ranges::any_of(written, [](const Buffer& b) { return b->scope == Scope::Local; });
    }
    for_each_block(stmt, [&](const Block& inner) {
      found = found || counts_threads(inner, in_parallel || is_collective(stmt));
    });
    return found;
  });
}

}  // namespace

void widen_block(Launch& kernel, const Context& context) {
  std::set<Buffer> accumulators;
  int64_t words = 0;
  walk(kernel.body, [&](const Stmt& stmt) {
    const auto* gemm = stmt.as<Gemm>();
    if (gemm != nullptr && accumulators.insert(storage(gemm->c.buffer())).second)
      words += gemm->m() * gemm->n() * gemm->c.buffer()->type.total_bits() / 32;
  });
  // Beyond two warpgroups, each thread's share of the register file shrinks as fast as its need.
  const auto is_cramped = [&] {
    return words > kMostAccumulated * kernel.threads && kernel.threads <= kWarpgroupSize;
  };
  if (!is_cramped() || !context.options.implicit_barriers || uses(kernel.body, kernel.thread) ||
      counts_threads(kernel.body, false)) {
    return;
  }
  context.choose(kernel.loc, Form::WidenedBlock);
  while (is_cramped()) kernel.threads *= 2;
}

}  // namespace tilewright
