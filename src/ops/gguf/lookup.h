// `embedding` from a GGUF weight.
#pragma once

#include "ops/gguf/panels.h"

namespace tilewright::ops {

/// Decodes the row that each `i32` names into a dense matrix. One that does not exist is NaN.
void look_up_rows(Call& call, const Strided& numbers, const Panels& table, const Strided& out);

}  // namespace tilewright::ops
