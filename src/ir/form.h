// The ways in which lowering can do what a program asks. `explain` shows which were taken, and the
// fuzzer counts them.
#pragma once

#include <cstdint>
#include <string_view>

#include "tilewright/error.h"

namespace tilewright {

enum class Form : uint8_t {
  // Gemms.
  WgmmaFromShared,
  WgmmaFromRegisters,
  Mma,
  ScalarGemm,
  PromotedSum,
  SeparateSum,
  FoldedClear,
  DeferredGemm,
  // Moving data.
  TmaLoad,
  TmaStore,
  StagedEpilogue,
  ForwardedEpilogue,
  AsyncCopy,
  LoadMatrix,
  StoreMatrix,
  VectorAccess,
  VectorAtomic,
  PackedConversion,
  NarrowedTile,
  // Loops and grids.
  ProducerByTma,
  ProducerByThreads,
  RotatedPipeline,
  FewerStages,
  BandedTiles,
  PersistentTiles,
  PairedTiles,
  WidenedBlock,
  StridedLoop,
  BoundedLoop,
  ReplicatedLoop,
  // Reductions.
  ShuffleReduction,
  SharedReduction,
  // Repairs.
  PassedThroughShared,
  KeptInShared,
  ReplicatedFragment,
  NarrowedToOwners,
  // Threads and shared memory.
  Role,
  Barrier,
  ProxyFence,
  Converged,
  ReusedShared,
};
inline constexpr int kForms = static_cast<int>(Form::ReusedShared) + 1;

/// A few words: `wgmma, with A in registers`.
std::string_view describe(Form form);

struct Choice {
  Loc loc;
  Form form;
};

}  // namespace tilewright
