// The kernels of the engram with a convolution. The tokens of all sequences are the rows of a
// matrix.
//
// A first launch gives each token two *factors* of its value: the gate, and the one that makes it
// the norm of the gated value, before the weight. So no row is stored, or rounded, on the way.
#pragma once

#include "ops/engram/match.h"
#include "ops/engram/sweep.h"

namespace tilewright::ops {

struct Convolution {
  static constexpr int kMostTaps = 8;

  Type hidden;
  Type value;  ///< Of `k` and `v`.
  int64_t width;
  int count;  ///< Of taps.
  Type gate_weight, value_weight, taps;

  bool operator==(const Convolution&) const = default;
};

// Each kernel starts with `x`, `k`, `v`, both weights, the taps, epsilon, the dilation, the length
// of a sequence, and the tokens x 2 factors.

/// It writes the factors.
struct ConvFactorsRecipe {
  Convolution conv;

  Kernel build() const;
  bool operator==(const ConvFactorsRecipe&) const = default;
};

/// Then takes `y`.
struct ConvRecipe {
  Convolution conv;

  Kernel build() const;
  bool operator==(const ConvRecipe&) const = default;
};

/// For sequences of one token. Then takes the state and the new one, each with a row for each
/// sequence, and `y`.
struct ConvStepRecipe {
  Convolution conv;

  Kernel build() const;
  bool operator==(const ConvStepRecipe&) const = default;
};

/// Then takes `dy`, an `f32` matrix for the gradient of the convolution's result, and a row for
/// each group of tokens with its gradients of the taps.
struct TapGradientsRecipe {
  Convolution conv;

  /// As many as keep the device busy.
  int64_t groups(int64_t tokens, int processors) const;
  Kernel build() const;
  bool operator==(const TapGradientsRecipe&) const = default;
};

/// Then takes `dy`, that matrix, `dv`, a vector for the gradient of the log of each gate, and the
/// partial gradients of the values' weight. Those have as many rows as the sweep's stride.
struct ValueGradientsRecipe {
  Convolution conv;

  Kernel build() const;
  bool operator==(const ValueGradientsRecipe&) const = default;
};

/// Then takes that vector, `dx`, `dk`, and the partial gradients of the gate's weight.
struct KeyGradientsRecipe {
  Convolution conv;

  Kernel build() const;
  bool operator==(const KeyGradientsRecipe&) const = default;
};

}  // namespace tilewright::ops
