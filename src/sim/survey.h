// Counting how well a kernel uses shared and global memory.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "tilewright/error.h"

namespace tilewright::sim {

struct Traffic {
  /// Through shared memory's 32 banks: how many it took, and would without conflicts.
  int64_t passes = 0, least_passes = 0;
  /// Of global memory: the bytes asked for, and those of the 32-byte sectors that hold them.
  int64_t used_bytes = 0, moved_bytes = 0;

  /// One instruction of one warp: an address for each lane, which is negative if it takes no part.
  void add_shared(std::span<const int64_t, 32> addresses, int bytes);
  /// One instruction, which takes `bytes` at each address.
  void add_global(std::vector<uint64_t> addresses, int bytes);
};

/// A survey runs one block of each launch, with no checks and without the tensor cores' arithmetic.
struct Survey {
  struct Launch {
    std::map<std::pair<std::string, int>, Traffic> lines;  ///< By file and line.
    std::string cut_short;  ///< Why the block did not get to its end.
    int64_t blocks = 0;

    Traffic& at(const Loc& loc) { return lines[{loc.file, loc.line}]; }
  };

  std::map<size_t, Launch> launches;  ///< By number. One with an empty grid is left out.
};

}  // namespace tilewright::sim
