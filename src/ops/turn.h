// How the roles of a kernel keep their place in a ring.
#pragma once

#include "tilewright/language.h"

namespace tilewright::ops {

/// A turn that a thread counts as a slot and a lap, so that the ring's calls need no division.
class Turn {
 public:
  explicit Turn(int stages) : stages_(stages), slot_(var("slot", i32)), lap_(var("lap", i32)) {}

  Expr slot() const {
    const Expr slot = let("slot", slot_);
    assume(slot >= 0 && slot < stages_);
    return slot;
  }
  Expr now() const {
    const Expr own = slot();
    return let("lap", lap_) * stages_ + own;
  }
  Expr next() const {
    const Expr is_last = let("is_last", slot_ == stages_ - 1);
    const Expr slot = let("next", select(is_last, 0, slot_ + 1));
    assume(slot >= 0 && slot < stages_);
    return let("lap", lap_ + cast(i32, is_last)) * stages_ + slot;
  }
  Expr previous_slot() const {
    const Expr slot = let("previous", select(slot_ == 0, stages_ - 1, slot_ - 1));
    assume(slot >= 0 && slot < stages_);
    return slot;
  }
  Expr is_in_first_lap() const { return lap_ == 0; }
  void advance() const {
    lap_ += cast(i32, slot_ == stages_ - 1);
    slot_ = select(slot_ == stages_ - 1, 0, slot_ + 1);
  }

 private:
  int stages_;
  Element slot_, lap_;
};

}  // namespace tilewright::ops
