// The state of a running kernel: a grid of blocks of warps.
#pragma once

#include <functional>
#include <map>

#include "runtime/formula.h"
#include "runtime/tensor_map.h"
#include "sim/lanes.h"

namespace tilewright::sim {

struct Warp;
struct ThreadBlock;

/// Acts on a warp's active lanes, of which there is always at least one.
struct Instruction {
  std::function<void(Warp&)> run;
  Loc loc;
  int rejoin = 0;  ///< The label to go to if `run` leaves no lane active.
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
  /// A tensor, or a view of one.
  struct Global {
    size_t argument;  ///< Among the kernel's tensors.
    std::vector<Formula> shape;
    std::vector<Formula> storage_shape, storage_strides;
    int storage_element_bits;
  };

  std::string name;
  int threads = 0;
  int64_t shared_bytes = 0;
  bool cooperative = false;
  std::vector<Instruction> instructions;
  std::vector<size_t> labels;
  std::vector<Register> constants;  ///< From index -1 down.
  std::vector<Scalar> scalars;
  std::vector<Global> globals;
  int registers = kFirstFree;
  int masks = 0;
};

/// One launch.
struct Grid {
  struct Global {
    uint8_t* data;
    int64_t bits;
    std::vector<int64_t> shape;
  };

  std::shared_ptr<const Code> code;
  std::array<int64_t, 3> extents;
  std::vector<Register> initial_registers;
  std::vector<Global> globals;
  std::vector<TensorMapSpec> maps;
  bool reports_undefined = true;
  uint64_t changes = 0;  ///< Counts the stores that changed memory, to tell a spin from progress.
};

/// Asynchronous work that is committed in groups, and is done only when something waits for it.
class Groups {
 public:
  void issue(std::function<void()> work) { pending_.push_back(std::move(work)); }
  void commit() { ends_.push_back(issued()); }
  /// Finishes all but the newest `groups` of the committed groups.
  void wait(size_t groups);
  /// Finishes the first `count` pieces that were ever issued.
  void finish(size_t count);

  size_t issued() const { return finished_ + pending_.size(); }
  bool idle() const { return pending_.empty(); }

 private:
  std::vector<std::function<void()>> pending_;
  std::vector<size_t> ends_;
  size_t finished_ = 0;
};

/// What keeps a warp from going on.
struct Wait {
  enum Kind : uint8_t {
    None,
    Barrier,   ///< `object` is its id.
    Mbarrier,  ///< `object` is its address.
    Loop,      ///< It has been in a `While` for long, and lets others run.
    Spin,      ///< The same, and nothing at all has changed since it last did so.
  };

  Kind kind = None;
  uint32_t object = 0;
};

/// Lanes that take different sides of a branch run one side after the other, and then rejoin.
struct Warp {
  /// All that decides what the warp does next.
  struct Snapshot {
    size_t next = 0;
    Mask active = 0;
    uint64_t changes = 0;
    std::vector<Register> registers;

    friend bool operator==(const Snapshot&, const Snapshot&) = default;
  };

  Warp(ThreadBlock& block, int index);
  Warp(const Warp&) = delete;

  Register& operator[](Value value) const { return file[value.index]; }
  /// Of any scalar type, as it is held.
  uint64_t bits(Value value, int lane) const {
    const uint64_t low = file[value.index].lanes[lane];
    return value.words() == 1 ? low : low | uint64_t{file[value.index + 1].lanes[lane]} << 32;
  }
  int64_t integer(Value value, int lane) const {
    const uint64_t held = bits(value, lane);
    const bool extend = value.type.bits <= 32 && value.type.is_signed_integer();
    return extend ? static_cast<int32_t>(held) : static_cast<int64_t>(held);
  }
  void set(Value value, int lane, uint64_t bits, bool undefined) const;
  Mask undefined(Value value) const;

  /// The value that all active lanes must agree on.
  int64_t uniform(Value value, std::string_view what) const;
  /// The active lanes in which a condition holds.
  Mask decide(Value condition) const;
  void require_defined(Mask undefined, std::string_view use) const;
  /// These two demand that all live lanes be active, and that all 32 be.
  void require_converged(std::string_view what) const;
  void require_full(std::string_view what) const;
  /// Throws a `CheckError` at the current instruction.
  [[noreturn]] void fail(int lane, std::string_view message) const;

  ThreadBlock& block;
  Grid& grid;
  const int index;
  std::vector<Register> registers;
  Register* const file;  ///< Register 0.

  size_t next = 0;
  const Instruction* current = nullptr;
  Mask live;                ///< The lanes that exist and have not left.
  Mask active;              ///< The ones that run the current instruction.
  std::vector<Mask> saved;  ///< Two for each enclosing branch or loop.
  Wait wait;
  bool ended = false;

  std::optional<bool> barrier_vote;  ///< Set when the barrier at which it last arrived opens.
  uint64_t trips = 0;                ///< Of all `While` loops.
  Snapshot last_pause;

  Groups gemms;
  std::array<Groups, kLanes> copies, store_reads, store_writes;
};

/// `bar.sync`
struct NamedBarrier {
  std::vector<Warp*> arrived;
  int expected = 0;  ///< Warps; zero for all that are live.
  bool vote = false;
};

struct Mbarrier {
  std::string name;
  int64_t expected = 0;
  int64_t pending = 0;
  int64_t bytes = 0;
  int64_t phase = 0;
};

/// Asynchronous work that reports to an mbarrier.
struct Delivery {
  uint32_t barrier;
  std::function<void()> land;
  const Instruction* tensor_load;  ///< Null for other work, which a block may abandon.
};

struct ThreadBlock {
  ThreadBlock(Grid& grid, int64_t number);
  ThreadBlock(const ThreadBlock&) = delete;

  std::string str() const;  ///< `block (1, 0, 0)`

  Grid& grid;
  const std::array<int64_t, 3> index;
  SharedMemory shared;
  std::vector<std::unique_ptr<Warp>> warps;  ///< In the order of their turns.
  int live_warps;
  std::array<NamedBarrier, 16> barriers;
  std::map<uint32_t, Mbarrier> mbarriers;
  std::vector<Delivery> deliveries;  ///< In order of issue.
};

}  // namespace tilewright::sim
