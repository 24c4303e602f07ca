// Checking the compiler's own work.
#pragma once

#include "ir/program.h"

namespace tilewright {

/// Checks that every variable and private buffer is bound where it is used, and that types agree.
/// A failure is an internal error that names `pass`.
void verify(const Launch& kernel, std::string_view pass);

}  // namespace tilewright
