// How the dialect's operations pair the dimensions of their operands.
#pragma once

#include "lang/builder.h"

namespace tilewright::ascend {

/// A point counts as one element.
Region region_of(const Operand& operand);
/// Whether the two are known to differ.
bool differ(const Expr& a, const Expr& b);

/// Loop `i` of as many as `extents` walks the dimension that stands as far from the last.
Window aligned(const Expr& corner, size_t loops);
/// Pairs the extents that are not 1 with those of the region, in order, if there are as many.
std::optional<Window> squeezed(const Region& region, const std::vector<Expr>& extents);
/// The part of `operand` that has these extents from its corner.
Window sized(std::string_view what, const Operand& operand, const std::vector<Expr>& extents,
             const Loc& loc);
/// Lets the dimensions of `input` follow those of `out`. A slice that is shorter than a whole
/// buffer, or than the call can tell, shortens `extents`.
Window broadcast(std::string_view what, const Operand& input, const Operand& out,
                 std::vector<Expr>& extents, const Loc& loc);

[[noreturn]] void refuse_extents(std::string_view what, const Region& a, const Region& b,
                                 const Loc& loc);

}  // namespace tilewright::ascend
