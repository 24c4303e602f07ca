// Operations of one thread that have an effect, or that involve its neighbours.
#pragma once

#include <string_view>

#include "tilewright/type.h"

namespace tilewright {

/// Operands are listed in order. `@x` is an `Op::Address` and `#x` an integer constant. An address
/// in registers that an instruction takes names consecutive 32-bit words. `-> x` is the result,
/// which the call may leave unbound.
enum class Intrinsic : uint8_t {
  // What programs write.
  Assume,       ///< condition. Lowering removes it.
  Assert,       ///< condition, with the call's text.
  Print,        ///< any values, after the call's text.
  Exit,         ///< The thread leaves the kernel.
  SyncThreads,  ///< All the threads that the program asked for. Lowering makes it a `Barrier`.
  Barrier,      ///< id, threads. `bar.sync`; 0 threads means all of the block that have not left.

  SyncWarp,       ///< mask.
  BarrierSignal,  ///< id, threads. `bar.arrive`: the warp counts, and does not wait.
  BarrierAny,     ///< id, threads, condition -> whether it held in any thread. `bar.red.or`.
  SyncRole,       ///< All the threads of the innermost role. Lowering makes it a `Barrier`.
  Ballot,         ///< condition, mask -> the lanes in which it holds.
  Match,          ///< value, mask -> the lanes that have the same bits.
  WarpReduce,     ///< 32-bit integer, #`Reduction` -> that of the lanes that have not left.
  ShuffleIndex,   ///< value, lane, width, mask -> value. Any scalar type.
  ShuffleXor,     ///< The same operands.
  ShuffleUp,
  ShuffleDown,
  AtomicAdd,  ///< @element, value, #`MemoryOrder` -> the old value.
  AtomicMax,
  AtomicOr,  ///< Of the bits, whatever the type.
  AtomicSwap,
  AtomicMin,
  BarrierInit,      ///< @mbarrier, arrivals.
  BarrierArrive,    ///< @mbarrier.
  BarrierExpect,    ///< @mbarrier, bytes. Expects the bytes, then arrives.
  BarrierWait,      ///< @mbarrier, parity.
  BarrierAddBytes,  ///< @mbarrier, bytes. Expects the bytes, and does not arrive.
  BarrierTest,      ///< @mbarrier, parity -> whether a wait would be over.
  FenceProxy,       ///< Orders this thread's shared accesses before those of TMA and wgmma.
  CopyCommit,       ///< Closes a group of `CopyAsync`.
  CopyWait,         ///< #groups that may stay pending.
  CopyArrive,       ///< @mbarrier. Its phase lasts until this thread's copies have landed.
  GemmWait,         ///< #groups that may stay pending, then @accumulators that are now ready.
  GrowRegisters,    ///< #registers.
  ShrinkRegisters,
  /// `rank` is a block's number in its cluster, and the address is that of the same place there.
  RemoteArrive,   ///< @mbarrier, rank.
  RemoteLoad,     ///< @shared, rank -> value.
  RemoteStore,    ///< @shared, rank, value.
  RemoteSend,     ///< @shared, rank, value, @mbarrier. A store that counts its 4 or 8 bytes there.
  ClusterArrive,  ///< #relaxed.
  ClusterWait,
  AwaitPrevious,  ///< Waits until the launch before this one has ended. `griddepcontrol.wait`.
  AllowNext,      ///< Lets a dependent launch start.
  RereadThread,   ///< A hint: the rest of the block derives nothing from an earlier thread number.
  Prefetch,       ///< @global. Asks the L2 cache for its line.
  /// Any values and addresses -> anything. Calls the CUDA function that the call's text names.
  Foreign,
  /// flag. From the cube unit it gives each vector unit a count, and from one of those, the cube.
  SetFlag,
  WaitFlag,  ///< flag. Takes a count from each unit of the other kind.

  // What lowering adds, and what experts may write too.
  Move,             ///< @to, @from, #bytes (1 to 16, a power of two; both are aligned to it).
  AtomicAddVector,  ///< @global element, @registers, #elements.
  Elect,            ///< -> true in one lane of the warp, always the same one.
  Post,             ///< @shared `i32`. Adds one to a semaphore, which passes on what was written.
  Take,             ///< The same. Waits until it can take one; the text says what that stands for.
  FenceBarrierInit,
  CopyAsync,     ///< @shared, @global, #bytes, condition. If false, reads nothing and writes zeros.
  CopiesLanded,  ///< Tells later passes that no copy is pending any more. Lowering removes it.
  /// `#map` is an index into the kernel's tensor maps.
  TmaLoad,   ///< #map, @shared, @mbarrier, coordinates from the innermost. @shared is unswizzled.
  TmaStore,  ///< #map, @shared, coordinates.
  TmaMulticast,  ///< As `TmaLoad`, with a mask of ranks before the coordinates.
  PrefetchMap,   ///< #map. Fetches it ahead of its first use.
  TmaCommit,
  TmaWaitRead,  ///< #groups whose sources may still be in use.
  TmaWait,      ///< #groups that may stay pending.
  LoadMatrix,   ///< @registers, @shared row, #matrices, #transposed.
  StoreMatrix,  ///< The same operands.
  Mma,          ///< @accumulator, @a, @b, with the call's `matrix`. m16n8, 32 bytes of K.
  /// @accumulator, @a in registers or its `u64` descriptor, b's descriptor, accumulate; with the
  /// call's `matrix`. m64, 32 bytes of K.
  Wgmma,
  WgmmaFence,
  WgmmaCommit,
  WgmmaWait,     ///< #groups that may stay pending.
  PinRegisters,  ///< @registers, #words. Keeps the CUDA compiler from moving their uses past it.

  // What lowering for a CPU adds.
  CompareSwap,  ///< @element, expected, desired -> the old bits. It is atomic.
  Await,        ///< condition. Other roles run until it holds.
  /// Has the C compiler keep no value in a vector register across this point. It would rather spill
  /// the sums of a micro-kernel than the constants of the loops around it.
  FreeRegisters,
  /// @global, vector. An aligned store that goes past the caches.
  StreamStore,
  /// @to, its row's length, @from, its row's length. A square of as many rows as a vector has
  /// lanes.
  Transpose,
  /// @c, @a, @b, #m, #n, #k, #the length of c's rows, #a's steps along m and along k, clear; with
  /// the call's `matrix`. A gemm of packed operands: see `cpu/packing.h`.
  Multiply,

  // For the simulator alone, about what lowering would hide from it.
  /// #loop, #storage, #`Claim`, first bit, `u64` value, iteration, #rank, indices, the loop's
  /// extents; the call's text names the buffer. The iteration is about to touch this element.
  ClaimElement,
  /// Indices, then as many extents; the text names the buffer. They are out of its bounds.
  ReportIndex,
  EndClaims,  ///< #loop, #warps. This warp, of so many, has made its claims for one run of the
              ///< loop.
};

enum class Claim : uint8_t { Read, Atomic, Write, WriteOfUnknown };

enum class MemoryOrder : uint8_t { Relaxed, Acquire, Release, AcquireRelease, Sequential };

/// A hint: how soon the L2 cache should drop what a copy brings.
enum class Eviction : uint8_t { Normal, First, Last };

/// The form of a tensor-core instruction.
struct MatrixForm {
  Type a, b, accumulator;
  int n = 8;
  bool a_mn_major = false;
  bool b_mn_major = false;
  bool fresh = false;  ///< It does not accumulate, and may put its result in other registers.
};

struct IntrinsicInfo {
  std::string_view name;
  /// A letter for each operand: `v` a value, `c` a constant, and for an address `r` if it is read,
  /// `w` written, `u` updated, `a` updated atomically, `b` an mbarrier. `d` is a descriptor or an
  /// address that is read. A final `*` allows any number of the letter before it.
  std::string_view operands;
  bool async_proxy = false;  ///< It reaches shared memory as TMA and wgmma do.

  char operand(size_t position) const;
};

const IntrinsicInfo& info(Intrinsic intrinsic);

}  // namespace tilewright
