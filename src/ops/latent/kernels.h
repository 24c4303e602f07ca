// The kernels of latent attention.
#pragma once

#include "ops/latent/rows.h"
#include "ops/latent/schedule.h"

namespace tilewright::ops {

/// The forward pass for any target, width and alignment.
struct PlainLatentRecipe {
  LatentForm form;
  LatentTiling tiling;
  /// The most columns of the result that a block sums. Others compute the same scores.
  int most_columns;

  Kernel build() const;
  bool operator==(const PlainLatentRecipe&) const = default;
};

/// The forward pass on Hopper.
struct StagedLatentRecipe {
  static constexpr int kRows = 64;

  LatentForm form;

  static bool takes(const LatentForm& form);
  Kernel build() const;
  bool operator==(const StagedLatentRecipe&) const = default;
};

/// The same for few heads, which that one would pad.
struct NarrowLatentRecipe {
  static constexpr int kMostHeads = 32;

  LatentForm form;
  int heads;  ///< In a block's tiles.

  static bool takes(const LatentForm& form, int64_t rows);
  Kernel build() const;
  bool operator==(const NarrowLatentRecipe&) const = default;
};

/// A block keeps a tile of heads. It sums their gradient, and adds to that of each of their keys.
struct SparseGradientRecipe {
  LatentForm form;
  LatentTiling tiling;
  /// Whether the keys' gradient has its columns in the order that the threads hold them, and the
  /// next step's keys are loaded while it is sent.
  bool is_hopper;

  Kernel build() const;
  bool operator==(const SparseGradientRecipe&) const = default;
};

/// Rounds that gradient of the keys, and puts its columns in order.
struct KeyGradientRecipe {
  LatentForm form;
  bool is_hopper;

  Kernel build() const;
  bool operator==(const KeyGradientRecipe&) const = default;
};

}  // namespace tilewright::ops
