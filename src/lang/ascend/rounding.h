// Conversions that round in a stated direction.
#pragma once

#include "tilewright/error.h"
#include "tilewright/expr.h"

namespace tilewright::ascend {

enum class Rounding : uint8_t { Even, Away, Down, Up, TowardsZero, Odd };

/// A float that is a whole number.
Expr round_to_whole(const Expr& x, Rounding rounding);
/// From a float to an integer, it saturates.
Expr convert(Type type, const Expr& x, Rounding rounding, const Loc& loc);

}  // namespace tilewright::ascend
