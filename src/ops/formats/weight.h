// Weights, as the products' kernels take them.
#pragma once

#include "ops/formats/coded.h"
#include "ops/formats/woven.h"

namespace tilewright::ops {

/// The types and shapes of a prepared weight's codes, scales and extra tensor.
struct PreparedLayout {
  struct Part {
    Type type;
    Shape shape;
  };

  /// `shape` is that of the floats. `scale` and `group` are those of the groups, if it has any.
  PreparedLayout(Format format, const Shape& shape, Type scale, int group, int group_rows);

  std::array<Part, 3> parts;
};

/// The experts' matrices lie one below the other. What its format lacks is absent.
struct Matrices {
  std::optional<Format> format;  ///< None for floats.
  std::optional<int64_t> experts;
  int64_t rows = 0, columns = 0;  ///< Of each.
  /// No running kernel writes them, so they may be read before the previous one has ended.
  bool are_settled = false;
  Strided values;
  Strided block_scales;  ///< Of FP8.
  int block_rows = kScaleGroup;
  std::optional<Woven> woven;
  Strided scales, zeros;  ///< Of woven codes: by expert, group and row.
  Strided factors;        ///< The outer scale of each row.
};

/// Floats, codes of FP8, or a prepared weight.
Matrices read_weight(Call& call, const std::string& name, const Weight& weight);

/// The group of a prepared weight that has so many of them.
int group_of(Format format, int64_t columns, int64_t groups);

}  // namespace tilewright::ops
