// Choosing cases by an expression, such as `dtype_a == fp8 and (m <= 128 or name ~ dsv)`.
#pragma once

#include "bench/cases.h"

namespace tilewright::bench {

/// Throws an `Error` if the expression is malformed, or names a field that no case has.
void keep_matching(std::vector<Case>& cases, std::string_view expression);

}  // namespace tilewright::bench
