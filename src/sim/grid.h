// A translated kernel, and one launch of it.
#pragma once

#include <functional>
#include <random>

#include <unordered_set>
#include "ir/program.h"
#include "runtime/formula.h"
#include "runtime/tensor_map.h"
#include "sim/lanes.h"
#include "sim/shadow.h"
#include "sim/survey.h"

namespace tilewright::sim {

/// Acts on a warp's active lanes, of which there is always at least one.
struct Instruction {
  std::function<void(Warp&)> run;
  Loc loc;
  int rejoin = 0;    ///< The label to go to if `run` leaves no lane active.
  Buffer allocates;  ///< If it starts the life of a local buffer.
};

/// One kernel, translated. A warp's registers are the constants, at negative indices; then the
/// thread's, warp's and block's numbers; then variables, local buffers and temporaries.
struct Code {
  static constexpr int kThread = 0, kWarp = 1, kBlock = 2, kFirstFree = 5;

  /// A constant that each launch fills in.
  struct Scalar {
    Value place;
    int symbol;
  };

  /// A tensor, or a view of one. The first few are those of the tensor maps.
  struct Global {
    Buffer buffer;
    size_t argument;  ///< Among the kernel's tensor maps, or else its tensors; unless addressed.
    bool written;
    std::vector<Formula> shape;
    std::vector<Formula> storage_shape, storage_strides;
    bool is_in_use_before = false;  ///< By the launch before, which a dependent one overlaps.
    /// Units pass tiles through it, padding and all, so it may be given undefined values.
    bool is_workspace = false;
  };

  const Loc& loc(uint32_t site) const { return instructions[site].loc; }
  /// `byte 256 of `tile``
  std::string shared_name(uint32_t address) const;
  /// `thread 3`, or `the cube unit`
  std::string thread_name(int thread) const;
  int cluster_size() const { return cluster[0] * cluster[1] * cluster[2]; }

  std::string name;
  int threads = 0;
  int min_blocks = 0;
  bool cooperative = false;
  std::array<int, 3> cluster{1, 1, 1};
  int64_t shared_bytes = 0;
  std::vector<Placement> shared;
  Agents agents;
  std::vector<NpuUnit> units;

  std::vector<Instruction> instructions;
  std::vector<size_t> labels;
  std::vector<Register> constants;  ///< From index -1 down.
  std::vector<Scalar> scalars;
  std::vector<Global> globals;
  int registers = kFirstFree;
  int masks = 0;
};

/// All that a launch starts from. It owns what it needs, so that a graph can run it later.
struct Setup {
  struct Global {
    uint8_t* data;
    int64_t bits = 0;
    std::vector<int64_t> shape;
    uint8_t* undefined = nullptr;  ///< A flag for each byte, if the call allocated it.
    bool is_scratch = false;       ///< It may be given undefined values, as an output may not.
    bool is_watched = false;       ///< The launch writes some of these bytes, so they can race.
  };

  std::shared_ptr<const Code> code;
  std::shared_ptr<void> call;  ///< Owns the flags above.
  Policy policy;
  uint64_t schedule = 0;  ///< The seed of a random one, or 0.
  std::array<int64_t, 3> extents;
  std::vector<Register> initial_registers;
  std::vector<Global> globals;
  std::vector<TensorMapSpec> maps;
  Survey::Launch* survey = nullptr;
};

struct Grid : Setup {
  explicit Grid(const Setup& setup);

  std::array<int64_t, 3> block_index(int64_t number) const;
  std::string block_name(int64_t number) const;  ///< `block (1, 0, 0)`

  const bool finds_races;  ///< Or anything else that takes a shadow.
  Shadow shadow;
  std::unordered_set<uintptr_t> mapped_pages;  ///< That pointers have been seen to lead to.
  std::vector<bool> has_ended;                 ///< For each block that has started.
  std::mt19937_64 random;
  int64_t steps = 0;
  /// The write that a read misses may be yet to come. So the report of an undefined value waits
  /// for a while, in case the race shows.
  std::optional<CheckError> postponed;
  int64_t last_step = INT64_MAX;
  uint64_t changes = 0;  ///< Counts the stores that changed memory, to tell a spin from progress.
};

}  // namespace tilewright::sim
