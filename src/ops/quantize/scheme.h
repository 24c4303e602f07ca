// The arithmetic of quantising one group.
#pragma once

#include <optional>

#include "tilewright/expr.h"

namespace tilewright::ops {

struct Scheme {
  Type code = e4m3;
  Type scale = f32;
  bool power_of_two = true;
  int64_t group = 128;  ///< The columns that share a scale.
  int group_rows = 1;
  /// If there is one, the codes are written as floats of this type.
  std::optional<Type> decoded;

  /// Whether those floats are multiplied by their scales, which are then not written.
  bool applies_scales() const { return decoded && power_of_two; }

  double largest_code() const;
  /// What a kernel is given for a floor. Below it, a scale or its inverse would not be normal.
  double least_amax(double floor) const;

  /// An integer that orders values by magnitude, with infinities and then NaNs above all others.
  static Expr magnitude(const Expr& x);
  /// The scale as an `f32`, from the group's largest `magnitude`.
  Expr scale_for(const Expr& largest, const Expr& least_amax) const;
  /// What the group's values are multiplied by.
  Expr inverse_for(const Expr& largest, const Expr& least_amax) const;
  Expr encode(const Expr& x, const Expr& inverse) const;

  bool operator==(const Scheme&) const = default;
};

}  // namespace tilewright::ops
