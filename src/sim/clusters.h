// What the blocks of a cluster do together: their barrier, and access to each other's memory.
#pragma once

#include "sim/machine.h"

namespace tilewright::sim {

void arrive_in_cluster(Warp& warp);
/// If the wait is not over it sets `Warp::wait`, and is run again later.
void wait_in_cluster(Warp& warp);

/// Runs `access` with the warp addressing the shared memory of the block of this rank.
void visit(Warp& warp, int64_t rank, FunctionRef<void()> access);
/// The same for each rank that the active lanes name, with only those lanes active.
void visit_each(Warp& warp, Value rank, FunctionRef<void()> access);

/// A block must not end while another may still be using its memory.
void check_no_visitors(const ThreadBlock& block);

}  // namespace tilewright::sim
