// Making room for barriers in code that not all threads run alike.
#pragma once

#include "passes/dependence.h"

namespace tilewright {

/// Rewrites a branch or loop whose way differs between threads, so that all of them pass between
/// any two of its statements: each statement runs under its own copy of the condition, and a loop
/// goes on while any thread has a trip left. A jump out of such a loop only sets a flag. `barrier`
/// holds the operands of their barrier.
Block converge(const Stmt& stmt, const Expr& thread, const std::vector<Expr>& barrier,
               Dependence& varying);

}  // namespace tilewright
