// Latent attention and its gradients, in `double`.
#pragma once

#include "ops/attention/exact.h"

namespace tilewright::ops {

/// What any of its operators is given.
struct KnownLatent {
  struct Source {
    Matrix kv;
    MaybeMatrix indices, lengths;
  };

  Matrix q;
  std::vector<Source> sources;
  int64_t value_dim;
  bool is_causal = false;
  std::optional<double> scale;
  MaybeMatrix sinks;
  bool is_pooled = false;  ///< Whether indices number the rows of all pages.
  MaybeMatrix page_table, q_descale, kv_descale;
};

Reference latent_reference(const KnownLatent& given);
Reference sparse_backward_reference(const KnownLatent& given, const KnownBackward& more);

}  // namespace tilewright::ops
