// Where the tensor cores keep their operands (PTX, "Matrix Fragments for mma.m16n8k16" and
// "Register Fragments" of wgmma). Both instructions use the same maps within a warp.
#pragma once

#include "ir/stmt.h"
#include "layout/layout.h"

namespace tilewright {

/// The K of one instruction, which is always 32 bytes.
inline int64_t k_step(Type operand) { return 256 / operand.bits; }

/// The first column of a warp's `instruction`th `mma.sync` along N.
///
/// Which columns and which K an instruction multiplies is ours to say, if its operands agree.
/// No instruction loads 32-bit elements transposed, so for those we weave four instructions over
/// 32 columns. A thread then holds 4 neighbours in a row of B, and 8 in a row of the accumulator.
/// It also takes rows 2q and 2q + 1 of K, not q and q + 4, which puts a warp's loads on all banks.
Expr column_of(const Expr& instruction, const GemmPlan& plan);
inline constexpr int64_t kWovenColumns = 32;

/// Warps take 16 rows each in turn, so four neighbours make the 64 rows of a wgmma. A thread's
/// registers go by instruction: along N first, then along M.
Layout accumulator_layout(int64_t m, int64_t n, const GemmPlan& plan);
/// Of an M x K fragment. Registers go along K first.
Layout a_layout(int64_t m, int64_t k, Type type, const GemmPlan& plan);
/// Of an N x K fragment, one instruction deep.
Layout b_layout(int64_t n, Type type, const GemmPlan& plan);

/// The constant bits of a wgmma descriptor (PTX, "Matrix Descriptor Format").
uint64_t descriptor_bits(const Panels& panels, bool mn_major);

}  // namespace tilewright
