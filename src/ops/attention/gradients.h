// The kernels of attention's backward pass.
//
// One launch keeps a tile of queries and passes the keys by it, and another does the reverse. That
// computes the scores twice, but needs no atomics, so the gradients are the same on every run.
#pragma once

#include "ops/attention/operands.h"

namespace tilewright::ops {

struct GradientRecipe {
  enum Of : uint8_t { Queries, Keys, Values, KeysAndValues };

  AttentionForm form;
  Of of;
  int rows;    ///< That a block keeps.
  int others;  ///< That pass by them in a step.
  int stages;

  AttentionOperands::Side side() const {
    return of == Queries ? AttentionOperands::Queries : AttentionOperands::Keys;
  }
  Kernel build() const;
  bool operator==(const GradientRecipe&) const = default;
};

}  // namespace tilewright::ops
