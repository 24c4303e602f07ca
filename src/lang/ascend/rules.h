// What a launch for an NPU may hold.
#pragma once

#include "ir/stmt.h"

namespace tilewright {

[[noreturn]] void refuse_threads(std::string_view what, const Loc& loc);
/// Refuses the instructions that only threads can run.
void check_npu_statements(const Block& body);
/// Refuses what would need the units to share more than global memory.
void check_units(const Block& body);

}  // namespace tilewright
