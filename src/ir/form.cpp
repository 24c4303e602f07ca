#include "ir/form.h"

#include <array>

namespace tilewright {

std::string_view describe(Form form) {
  static constexpr auto kWords = std::to_array<std::string_view>({
      "wgmma, with A in shared memory",
      "wgmma, with A in registers",
      "mma.sync",
      "a gemm without tensor cores",
      "FP8 products summed apart, then added",
      "a sum in registers of its own, then added",
      "the clear folded into the gemm",
      "deferred into the next trip",
      "TMA load",
      "TMA store",
      "stored through each warp's staging tile",
      "stored without its shared tile",
      "cp.async",
      "ldmatrix",
      "stmatrix",
      "vector accesses",
      "vector atomics",
      "packed conversions",
      "kept in 16 bits until it is read",
      "loaded ahead by a producer's TMA",
      "loaded ahead by a producer's threads",
      "loaded ahead in a rotated loop",
      "fewer stages than asked for",
      "blocks ordered in bands",
      "persistent blocks",
      "heavy and light blocks paired",
      "more threads than asked for",
      "iterations dealt out at run time",
      "run to a constant bound, under a guard",
      "iterations repeated by replicas",
      "reduced by shuffles",
      "reduced through shared memory",
      "a fragment passed through shared memory",
      "a fragment kept in shared memory",
      "a fragment held whole by each thread",
      "left to the threads that own the fragment",
      "a role of some of the threads",
      "a barrier inserted",
      "a proxy fence inserted",
      "divergent code brought into step",
      "shared memory reused",
  });
  static_assert(kWords.size() == kForms);
  return kWords[static_cast<size_t>(form)];
}

}  // namespace tilewright
