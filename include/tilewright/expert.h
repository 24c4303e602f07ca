// The expert operations of the C++ tile language: roles, barriers, asynchronous work, clusters,
// layouts and foreign code. Where a GPU lacks an asynchronous form, the work is done at once.
#pragma once

#include <functional>
#include <optional>

#include "tilewright/language.h"

namespace tilewright {
inline namespace language {

// Roles

/// Only these threads run the body, and share its tile operations. Roles with no thread in common
/// run at the same time. On Hopper, whole warpgroups may set how many `registers` each thread has.
struct RoleOptions {
  int first = 0;
  int threads = 128;
  int registers = 0;
};
Once<Taken> role(RoleOptions options, const Loc& loc = {});

/// Counts at the barrier of `sync_threads(id, threads)`, and does not wait.
void arrive(const Expr& id, int threads, const Loc& loc = {});

/// A hint for the top of an outer loop: what the rest of its body derives from the thread's number
/// is computed in each trip, and not kept in registers throughout.
void recompute_addresses(const Loc& loc = {});

// Mbarriers

/// `count` barriers, each of whose phases ends after so many arrivals and all expected bytes.
Tile barriers(std::string name, int count, int arrivals, const Loc& loc = {});
/// One arrival for each thread.
void arrive(const Element& barrier, const Loc& loc = {});
/// Each thread adds `bytes` to what the phase awaits, then arrives.
void arrive_expecting(const Element& barrier, const Expr& bytes, const Loc& loc = {});
void arrive_in_block(const Element& barrier, const Expr& rank, const Loc& loc = {});
/// One arrival for each thread, when its asynchronous copies have landed.
void arrive_after_copies(const Element& barrier, const Loc& loc = {});
/// Until the parity of the current phase differs from `parity`.
void wait(const Element& barrier, const Expr& parity, const Loc& loc = {});
/// Whether that wait would be over at once.
Expr is_ready(const Element& barrier, const Expr& parity, const Loc& loc = {});

/// The barriers of slots that one role fills and another empties. A turn counts from 0 how many
/// slots were filled before. Every thread of a role makes its calls.
class Ring {
 public:
  /// `writers` threads commit each slot, and `readers` threads, in whole warps, release it.
  Ring(int stages, int writers, int readers, const Loc& loc = {});

  /// Waits until the turn's slot is free, and gives its number.
  Expr acquire(const Expr& turn, const Loc& loc = {}) const;
  /// For the turn's TMA loads.
  Element barrier(const Expr& turn, const Loc& loc = {}) const;
  void commit(const Expr& turn, const Loc& loc = {}) const;

  /// Waits until the turn's slot is full, and gives its number.
  Expr wait(const Expr& turn, const Loc& loc = {}) const;
  Expr is_ready(const Expr& turn, const Loc& loc = {}) const;
  /// With a rank, it frees the slot in that block of the cluster.
  void release(const Expr& turn, const Expr& rank = {}, const Loc& loc = {}) const;
  /// Frees it in every block.
  void release_in_cluster(const Expr& turn, const Loc& loc = {}) const;

 private:
  std::shared_ptr<const BufferNode> full_, empty_;
};

// Asynchronous copies and gemms

/// A shared tile for which the compiler places no barrier and no fence. It is swizzled only if
/// wgmma needs that.
Tile shared_by_hand(std::string name, Type type, std::vector<Expr> shape, const Loc& loc = {});
/// Once a barrier has followed it, TMA and wgmma may use what this thread stored in such a tile.
void fence_proxy(const Loc& loc = {});

struct TmaOptions {
  /// A hint: how soon the L2 cache should drop the data.
  enum Evict : uint8_t { Normal, First, Last };

  Evict evict = Normal;
  Expr ranks;  ///< A mask of blocks that all make this same load, which is then read once.
};

/// From global to shared memory. It adds its bytes to the barrier, and does not arrive.
void start_load(const Part& from, const Part& to, const Element& barrier,
                const TmaOptions& options = {}, const Loc& loc = {});
/// From a shared tile or a fragment to global memory. It closes a group.
void start_store(const Part& from, const Part& to, const TmaOptions& options = {},
                 const Loc& loc = {});
/// From global to shared memory, 16 bytes for each thread in turn. It closes a group.
void start_copy(const Part& from, const Part& to, const Loc& loc = {});
/// This thread's own copy of 4, 8 or 16 bytes: `count` elements from `from` on. Unless `reads`
/// holds and they exist, it writes zeros.
void start_thread_copy(const Element& from, const Element& to, int count, const Expr& reads = true,
                       const Loc& loc = {});
void close_copy_group(const Loc& loc = {});

/// Each waits until at most so many of this thread's groups are pending.
void wait_for_copies(int pending = 0, const Loc& loc = {});
void wait_for_stores(int pending = 0, const Loc& loc = {});
/// Only until their tiles have been read.
void wait_for_store_reads(int pending = 0, const Loc& loc = {});
void wait_for_gemms(int pending = 0, const Loc& loc = {});

/// A hint: brings part of a tensor into the L2 cache.
void prefetch(const Part& part, const Loc& loc = {});

// Clusters and dependent launch

Expr rank_in_cluster(const Loc& loc = {});
void arrive_in_cluster(const Loc& loc = {});
void wait_in_cluster(const Loc& loc = {});
void sync_cluster(const Loc& loc = {});
/// An element of a shared tile, as another block of the cluster has it.
Expr load_from_block(const Element& element, const Expr& rank, const Loc& loc = {});
void copy_to_block(const Part& from, const Part& to, const Expr& rank, const Loc& loc = {});

/// Starts a store of 32 or 64 bits, which counts its bytes at that block's barrier. A packed value
/// fills the elements from this one on. The other block calls `arrive_expecting`.
void send_to_block(const Element& element, const Expr& rank, const Expr& value,
                   const Element& barrier, const Loc& loc = {});

/// The launch may overlap the one before it, until here.
void wait_for_previous_launch(const Loc& loc = {});
/// Lets the next launch start, if it waits for this one.
void allow_next_launch(const Loc& loc = {});

// Warps

/// A bit for each lane in which the condition holds.
Expr ballot(const Expr& condition, const Loc& loc = {});
/// A bit for each lane that has the same value as this one.
Expr match(const Expr& value, const Loc& loc = {});
/// `c += a * b` by `mma.sync`: 16 x 8 outputs over 32 bytes of K. Each element starts a run of a
/// local buffer, and `type` is what the bits of `a` and `b` hold.
void mma(const Element& c, const Element& a, const Element& b, Type type, const Loc& loc = {});

// Layouts

/// The thread that holds a copy of an element, or that runs an iteration.
using ThreadOf = std::function<Expr(const std::vector<Expr>& index, const Expr& replica)>;

void place_elements(const Tile& fragment, const ThreadOf& thread, int replicas = 1,
                    const Loc& loc = {});
/// A parallel loop. Iterations that share a thread may depend on each other.
Once<std::vector<Expr>> parallel_on(std::vector<Expr> extents, const ThreadOf& thread,
                                    const Loc& loc = {});

// Foreign code, which only target `cuda` runs

void import_source(const std::string& cuda, const Loc& loc = {});
/// Stands for the address of an element among the arguments of `call`.
Expr pointer_to(const Element& element);
Expr call(std::optional<Type> result, std::string function, const std::vector<Expr>& arguments,
          const Loc& loc = {});

}  // namespace language
}  // namespace tilewright
