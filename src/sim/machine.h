// The state of a running block and its warps.
#pragma once

#include "sim/claims.h"
#include "sim/grid.h"

namespace tilewright::sim {

struct ThreadBlock;
struct Cluster;

/// Asynchronous work that is committed in groups, and need not be done until something waits for
/// it.
class Groups {
 public:
  void issue(std::function<void()> work) { pending_.push_back(std::move(work)); }
  void commit(int32_t time) { ends_.push_back({issued(), time}); }
  /// Finishes all but the newest `groups` of the committed groups.
  void wait(size_t groups);
  /// Finishes the first `count` pieces that were ever issued.
  void finish(size_t count);
  size_t issued() const { return finished_ + pending_.size(); }
  /// When the newest group that has been awaited was committed.
  int32_t awaited() const { return awaited_.time; }
  bool all_awaited() const { return awaited_.count == issued(); }

 private:
  struct End {
    size_t count = 0;
    int32_t time = 0;
  };

  std::vector<std::function<void()>> pending_;
  std::vector<End> ends_;
  size_t finished_ = 0;
  End awaited_;
};

/// What keeps a warp from going on.
struct Wait {
  enum Kind : uint8_t {
    None,
    Barrier,    ///< `object` is its id.
    Mbarrier,   ///< `object` is its address.
    Semaphore,  ///< `Warp::lacks` says what for.
    Cluster,    ///< At the cluster's barrier.
    Registers,  ///< `object` is how many each thread asks for.
    Loop,       ///< It has been in a `While` for long, and lets others run.
    Spin,       ///< The same, and nothing at all has changed since it last did so.
  };

  Kind kind = None;
  uint32_t object = 0;
};

/// What wgmma and the thread itself have lately done to one register.
struct RegisterUse {
  Stamp gemm;
  int columns = 0;  ///< Of that gemm, if it accumulates here; 0 if it reads its A here.
  /// How many `wgmma.fence`s the warp had run when it last read and wrote the register.
  int32_t read_after = 0, written_after = 0;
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

  /// The number of the current instruction.
  uint32_t site() const { return current - code.instructions.data(); }
  const Groups& groups(Unit unit, int lane) const;
  /// Notes that the current instruction has read `what`, which is undefined. Gives the origin.
  uint32_t blame(std::string what) const;

  void require_defined(Value value, std::string_view use) const;
  void report_undefined(int lane, uint32_t origin, std::string_view use) const;
  /// These two demand that all live lanes be active, and that all 32 be.
  void require_converged(std::string_view what) const;
  void require_full(std::string_view what) const;

  // Faults at the current instruction. `report` follows the policy, and may return.
  bool wants(Check check) const { return grid.policy.wants(check, current->loc); }
  CheckError finding(Check check, int lane, std::string_view message) const;
  void report(Check check, int lane, std::string_view message) const;
  [[noreturn]] void fail(Check check, int lane, std::string_view message) const;

  ThreadBlock& block;
  Grid& grid;
  const Code& code;
  const int index;
  ThreadBlock* addressed;  ///< Whose shared memory the current instruction names.
  std::vector<Register> registers;
  Register* const file;  ///< Register 0.

  size_t next = 0;
  const Instruction* current = nullptr;
  Mask live;                ///< The lanes that exist and have not left.
  Mask active;              ///< The ones that run the current instruction.
  std::vector<Mask> saved;  ///< Two for each enclosing branch or loop.

  Wait wait;
  std::string lacks;
  bool ended = false;
  std::optional<bool> barrier_vote;  ///< Set when the barrier at which it last arrived opens.
  uint64_t trips = 0;                ///< Of all `While` loops.
  int64_t cluster_arrivals = 0;
  bool awaits_cluster = false;  ///< It has arrived at that barrier, and not yet waited.
  Snapshot last_pause;

  Groups gemms;
  std::array<Groups, kLanes> copies, store_reads, store_writes;

  int32_t time = 1;
  Clock known;
  int32_t gemm_fences = 0;
  std::vector<RegisterUse> register_uses;  ///< Empty in a kernel without wgmma.
  int register_budget;                     ///< Of each thread.
};

/// `bar.sync`
struct NamedBarrier {
  std::vector<Warp*> arrived;
  int signals = 0;   ///< The warps that have arrived, and do not wait.
  int expected = 0;  ///< Warps; zero for all that are live.
  bool vote = false;
  Clock clock;
};

struct Mbarrier {
  std::string name;
  uint16_t number = 0;
  const Warp* home = nullptr;  ///< The one that initialised it.
  int32_t time = 0;  ///< How many phases have ended at this address, over all initialisations.
  Stamp initialised;
  bool is_fenced = false;  ///< TMA can see that it is initialised.

  int64_t expected = 0;
  int64_t pending = 0;
  int64_t bytes = 0;
  int64_t bytes_in_flight = 0;
  int64_t phase = 0;

  Clock gathering, completed;  ///< Of the phases up to this one, and up to the last.
  std::array<std::vector<Stamp>, 3> arrivals;  ///< By phase, for this one and the two before.
  std::vector<Stamp> waits;                    ///< Those that the last phase let pass.
};

/// Asynchronous work that reports to an mbarrier.
struct Delivery {
  uint32_t barrier;
  std::function<void()> land;
  const Instruction* tensor_load;  ///< Null for other work, which a block may abandon.
};

struct ThreadBlock {
  ThreadBlock(Cluster& cluster, Grid& grid, int64_t number);
  ThreadBlock(const ThreadBlock&) = delete;

  std::string str() const { return grid.block_name(number); }

  Cluster& cluster;
  Grid& grid;
  const uint32_t number;
  SharedMemory shared;
  Shadow shadow;
  Claims claims;
  std::map<uint32_t, std::string> undefined_reads;  ///< The latest, by origin.
  uint32_t stored_origin = 0;  ///< Of the latest undefined value to go to shared memory.
  std::vector<std::unique_ptr<Warp>> warps;  ///< In the order of their turns.
  int live_warps;
  int spare_registers = 0;  ///< That warps have given up, counted for one lane.

  std::array<NamedBarrier, 16> barriers;
  Clock departed;                       ///< Of the warps that have ended.
  const Warp* first_through = nullptr;  ///< The first to run to the end, rather than leave.
  /// The first time that warps met at a barrier from two lines: one warp's, and another's.
  std::optional<std::pair<Stamp, Stamp>> first_mismatch;
  std::map<uint32_t, Mbarrier> mbarriers;
  std::map<uint32_t, std::vector<Clock>> semaphores;  ///< For each count, the oldest first.
  std::vector<Delivery> deliveries;                   ///< In order of issue.
  std::vector<Stamp> launch_waits;                    ///< For the launch before.
  /// The latest access to this block's memory by each warp of the cluster's other blocks.
  std::map<std::pair<uint32_t, int>, Stamp> visits;
};

/// Blocks that are resident together. Without clusters, each block is one by itself.
struct Cluster {
  /// Its blocks are numbered from `first`, in order of rank.
  Cluster(Grid& grid, int64_t first);
  Cluster(const Cluster&) = delete;

  int live_warps() const;
  ThreadBlock& numbered(uint32_t number) const { return *blocks[number - blocks[0]->number]; }

  std::vector<std::unique_ptr<ThreadBlock>> blocks;
  int64_t phase = 0;  ///< Of its barrier.
  Clock gathering, completed;
};

}  // namespace tilewright::sim
