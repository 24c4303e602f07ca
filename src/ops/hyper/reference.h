// The hyper-connections in `double`.
#pragma once

#include "ops/reference.h"
#include "tilewright/ops.h"

namespace tilewright::ops {

struct KnownSplit {
  Matrix scale, base;
  SinkhornOptions options;
};

struct KnownMixingGradients {
  MaybeMatrix pre, post, comb;
};

Reference split_reference(const Matrix& mixes, const KnownSplit& split);
Reference split_backward_reference(const KnownMixingGradients& given, const Matrix& mixes,
                                   const KnownSplit& split);

struct KnownPre {
  Matrix x, weight;
  KnownSplit split;
  double eps;
};

Reference pre_reference(const KnownPre& pre);
Reference pre_backward_reference(const KnownPre& pre, const Matrix& mixes, const Matrix& dy,
                                 const KnownMixingGradients& given, const MaybeMatrix& d_mixes);

struct KnownPost {
  Matrix f, x, post, comb;
};

Reference post_reference(const KnownPost& post);
Reference post_backward_reference(const KnownPost& post, const Matrix& d_out);

}  // namespace tilewright::ops
