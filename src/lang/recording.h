// What the parts of the C++ tile language share.
#pragma once

#include "lang/builder.h"

namespace tilewright {
inline namespace language {

/// The one that is recording on this thread, ready for the next statement.
Builder& builder(const Loc& loc);

/// Refuses an expression that has no value.
const Expr& checked(const Expr& value, const Loc& loc);
std::vector<Expr> checked(std::vector<Expr> values, const Loc& loc);

}  // namespace language
}  // namespace tilewright
