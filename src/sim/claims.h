// Finds iterations of a parallel loop that depend on each other. Lowering may happen to give both
// to one thread, or their element to a register, so the shadow of memory is not enough.
#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include "ir/intrinsic.h"
#include "sim/lanes.h"

namespace tilewright::sim {

struct Warp;

/// The operands of `Intrinsic::ClaimElement`.
struct ClaimOperands {
  int64_t loop;
  int64_t storage;
  Claim kind;
  Value position, value, iteration;
  std::vector<Value> indices, extents;
  std::string buffer;
};

/// Those of one block.
class Claims {
 public:
  void add(Warp& warp, const ClaimOperands& operands);
  void end(const Warp& warp, int64_t loop, int warps);

 private:
  struct Entry {
    int64_t storage;
    int64_t iteration;
    uint64_t value;
    uint32_t site;
    uint16_t thread;
    Claim kind;
  };
  /// One run of a loop. Warps make their claims on it at different times.
  struct Run {
    std::unordered_multimap<int64_t, Entry> entries;  ///< By position; two of a kind at most.
    int ended_warps = 0;
  };

  static void report(const Warp& warp, int lane, const ClaimOperands& operands, const Entry& other);

  std::map<std::pair<int64_t, int>, int64_t> runs_ended_;  ///< By loop and warp.
  std::map<std::pair<int64_t, int64_t>, Run> runs_;        ///< By loop and number.
};

}  // namespace tilewright::sim
