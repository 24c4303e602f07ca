#include "ir/intrinsic.h"

#include <array>

namespace tilewright {
namespace {

constexpr auto kIntrinsics = std::to_array<IntrinsicInfo>({
    {"assume", "v"},
    {"assert", "v"},
    {"print", "v*"},
    {"exit", ""},
    {"sync_threads", ""},
    {"barrier", "vv"},
    {"sync_warp", "v"},
    {"barrier_signal", "vv"},
    {"barrier_any", "vvv"},
    {"sync_role", ""},
    {"ballot", "vv"},
    {"match", "vv"},
    {"warp_reduce", "vc"},
    {"shuffle_index", "vvvv"},
    {"shuffle_xor", "vvvv"},
    {"shuffle_up", "vvvv"},
    {"shuffle_down", "vvvv"},
    {"atomic_add", "avc"},
    {"atomic_max", "avc"},
    {"atomic_or", "avc"},
    {"atomic_swap", "avc"},
    {"atomic_min", "avc"},
    {"barrier_init", "bv"},
    {"barrier_arrive", "b"},
    {"barrier_expect", "bv"},
    {"barrier_wait", "bv"},
    {"barrier_add_bytes", "bv"},
    {"barrier_test", "bv"},
    {"fence_proxy", ""},
    {"copy_commit", ""},
    {"copy_wait", "c"},
    {"copy_arrive", "b"},
    {"gemm_wait", "cu*"},
    {"grow_registers", "c"},
    {"shrink_registers", "c"},
    {"remote_arrive", "bv"},
    {"remote_load", "rv"},
    {"remote_store", "wvv"},
    {"remote_send", "wvvb"},
    {"cluster_arrive", "c"},
    {"cluster_wait", ""},
    {"await_previous", ""},
    {"allow_next", ""},
    {"reread_thread", ""},
    {"prefetch", "r"},
    {"foreign", "u*"},
    {"set_flag", "v"},
    {"wait_flag", "v"},
    {"move", "wrc"},
    {"atomic_add_vector", "arc"},
    {"elect", ""},
    {"post", "a"},
    {"take", "a"},
    {"fence_barrier_init", ""},
    {"copy_async", "wrcv"},
    {"copies_landed", ""},
    {"tma_load", "cwbv*", true},
    {"tma_store", "crv*", true},
    {"tma_multicast", "cwbv*", true},
    {"prefetch_map", "c"},
    {"tma_commit", ""},
    {"tma_wait_read", "c"},
    {"tma_wait", "c"},
    {"load_matrix", "wrcc"},
    {"store_matrix", "rwcc"},
    {"mma", "urr"},
    {"wgmma", "uddv", true},
    {"wgmma_fence", ""},
    {"wgmma_commit", ""},
    {"wgmma_wait", "c"},
    {"pin_registers", "uc"},

    {"compare_swap", "avv"},
    {"await", "v"},
    {"free_registers", ""},
    {"stream_store", "wv"},
    {"transpose", "wvrv"},
    {"multiply", "urrccccccv"},

    {"claim_element", "cccv*"},
    {"report_index", "v*"},
    {"end_claims", "cc"},
});
static_assert(kIntrinsics.size() == static_cast<size_t>(Intrinsic::EndClaims) + 1);

}  // namespace

char IntrinsicInfo::operand(size_t position) const {
  if (operands.ends_with('*') && position + 2 >= operands.size()) {
    return operands[operands.size() - 2];
  }
  return position < operands.size() ? operands[position] : '?';
}

const IntrinsicInfo& info(Intrinsic intrinsic) {
  return kIntrinsics[static_cast<size_t>(intrinsic)];
}

}  // namespace tilewright
