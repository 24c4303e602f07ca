// The mathematics that all the references of attention share, however a query's keys are chosen.
#pragma once

#include "ops/reference.h"

namespace tilewright::ops {

/// From the end; 1 if there is no such dimension.
int64_t extent(const Matrix& x, size_t back);

/// The rows of `k` and `v` that one row of `q` sees.
struct Sight {
  std::vector<int64_t> keys;
  double gain = 1, value_gain = 1;
};

struct KnownBackward {
  Matrix d_out, out, lse;
  MaybeMatrix d_lse;
};

struct ExactAttention {
  /// The rows of `q` that see a row of `k`.
  using Seers = std::function<std::vector<int64_t>(int64_t key)>;

  Matrix q, k, v;
  MaybeMatrix sinks;
  std::optional<double> softcap;
  Type multiplied;
  std::function<Sight(int64_t row)> sight;

  /// The result and the log-sum-exp. The work is left to count.
  Reference forward(Type out) const;
  /// The gradients of `q`, `k`, `v` and the sinks.
  std::vector<Outcome> backward(const KnownBackward& more, double scale, const Seers& seers) const;
};

}  // namespace tilewright::ops
