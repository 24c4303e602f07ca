// Expressions as text.
#pragma once

#include "expr/node.h"

namespace tilewright {

/// `name` spells each variable, and the buffer of each load or address.
std::string to_text(const Expr& e, FunctionRef<std::string(const Expr&)> name);
/// As `(64, n)`.
std::string to_text(std::span<const Expr> shape);

}  // namespace tilewright
