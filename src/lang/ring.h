// A ring of slots that one role fills and another empties.
#pragma once

#include "lang/builder.h"

namespace tilewright {

/// The mbarriers of a ring. The program keeps the slots' contents, in tiles with a first dimension
/// of `stages`. A *turn* counts from 0 how many slots have been filled before. Being a plain value,
/// it may outlive a loop, and a later one can be awaited early.
///
/// A slot is filled between `acquire` and `commit`, and read between `wait` and `release`. Every
/// thread of a role makes these calls.
struct RingBarriers {
  Buffer full;
  Buffer empty;

  /// `readers` counts the threads of every block that releases a slot here.
  static RingBarriers allocate(Builder& builder, int stages, int writers, int readers,
                               const Loc& loc);

  Expr slot(const Expr& turn) const;
  /// The mbarrier that counts the bytes of a turn's TMA loads.
  Expr barrier(const Expr& turn) const;

  /// These two give the slot.
  Expr acquire(Builder& builder, const Expr& turn, const Loc& loc) const;
  Expr wait(Builder& builder, const Expr& turn, const Loc& loc) const;
  /// Whether `wait` would be over at once.
  Expr is_ready(Builder& builder, const Expr& turn, const Loc& loc) const;
  void commit(Builder& builder, const Expr& turn, const Loc& loc) const;
  /// `rank`, if defined, names the block of the cluster whose ring it is.
  void release(Builder& builder, const Expr& turn, const Expr& rank, const Loc& loc) const;
  void release_in_cluster(Builder& builder, const Expr& turn, const Loc& loc) const;
};

}  // namespace tilewright
