// What the selecting operators should give.
#pragma once

#include "ops/reference.h"

namespace tilewright::ops {

struct KnownBounds {
  MaybeMatrix starts, ends;
};

struct KnownIndex {
  Matrix q;
  MaybeMatrix q_scales;
  Matrix k;
  MaybeMatrix k_scales;
  Matrix weights;
  KnownBounds bounds;
  MaybeMatrix page_table;
};

Reference index_scores_reference(const KnownIndex& given);
Reference top_k_reference(const Matrix& scores, int64_t k, const KnownBounds& bounds);

}  // namespace tilewright::ops
