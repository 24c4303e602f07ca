// The IR as text.
#pragma once

#include "ir/program.h"

namespace tilewright {

/// All that decides the program's meaning and its lowering, and no source location. Equal programs
/// give equal text in every process, so it can key a cache.
std::string print(const Program& program);
std::string print(const Block& block);

}  // namespace tilewright
