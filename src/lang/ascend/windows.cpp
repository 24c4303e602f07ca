#include "lang/ascend/windows.h"

#include <algorithm>

#include "expr/facts.h"
#include "expr/text.h"
#include "support/check.h"

namespace tilewright::ascend {
namespace {

/// Of `count` loops, each of `loops` walks the axis that stands in its place in `axes`.
Window paired(const Expr& corner, const std::vector<int>& axes, const std::vector<int>& loops,
              size_t count) {
  Window window{corner, std::vector(count, Window::kNone)};
  for (size_t i = 0; i < axes.size(); ++i) window.axes[loops[i]] = axes[i];
  return window;
}

}  // namespace

Region region_of(const Operand& operand) {
  if (!operand.is_point()) return {operand.corner, operand.extents};
  return {operand.corner, std::vector<Expr>(operand.buffer()->shape.size(), 1)};
}

bool differ(const Expr& a, const Expr& b) { return simplify(a - b).as_int().value_or(0) != 0; }

Window aligned(const Expr& corner, size_t loops) {
  Window window{corner};
  const int rank = corner->buffer->rank();
  for (int axis = rank - static_cast<int>(loops); axis < rank; ++axis)
    window.axes.push_back(std::max(axis, Window::kNone));
  return window;
}

std::optional<Window> squeezed(const Region& region, const std::vector<Expr>& extents) {
  const std::vector<int> axes = region.axes();
  const std::vector<int> loops = Region{{}, extents}.axes();
  if (axes.size() != loops.size()) return std::nullopt;
  return paired(region.corner, axes, loops, extents.size());
}

Window sized(std::string_view what, const Operand& operand, const std::vector<Expr>& extents,
             const Loc& loc) {
  const Region own = operand.is_point() ? whole(operand.buffer()) : region_of(operand);
  const Window window = aligned(operand.corner, extents.size());
  bool lacks_axis = false;
  bool meets_unit = false;
  for (size_t loop = 0; loop < extents.size(); ++loop) {
    if (is_const(extents[loop], 1)) continue;
    lacks_axis |= window.axes[loop] == Window::kNone;
    meets_unit |= window.axes[loop] != Window::kNone && is_const(own.extents[window.axes[loop]], 1);
  }
  // A tile may overhang a dimension of a tensor that has the extent 1.
  const bool overhangs = operand.is_point() && operand.buffer()->scope == Scope::Global;
  if (!lacks_axis && (!meets_unit || overhangs)) return window;
  if (const auto other = squeezed({operand.corner, own.extents}, extents)) return *other;
  if (!lacks_axis) return window;

  const std::vector<int> loops = Region{{}, extents}.axes();
  if (std::ssize(loops) > operand.buffer()->rank()) {
    throw CompileError(loc,
                       format("{}: `{}` has {} dimensions, too few for the extents {}", what,
                              operand.buffer()->name, operand.buffer()->rank(), to_text(extents)))
        .note(operand.buffer()->loc, format("`{}` is declared here", operand.buffer()->name));
  }
  return paired(operand.corner, aligned(operand.corner, loops.size()).axes, loops, extents.size());
}

Window broadcast(std::string_view what, const Operand& input, const Operand& out,
                 std::vector<Expr>& extents, const Loc& loc) {
  const Region from = region_of(input);
  const Region to = region_of(out);
  const auto fits = [&](const Window& window) {
    for (const int axis : from.axes()) {
      const auto loop = std::ranges::find(window.axes, axis);
      if (loop == window.axes.end()) return false;
      const Expr& wanted = to.extents[loop - window.axes.begin()];
      const bool is_longer = simplify(from.extents[axis] - wanted).as_int() > 0;
      const bool may_differ =
          is_longer ? input.is_buffer && !out.is_buffer : out.is_buffer && !input.is_buffer;
      if (differ(from.extents[axis], wanted) && !may_differ) return false;
    }
    return true;
  };
  const auto is_exact = [&](const Window& window) {
    return std::ranges::all_of(from.axes(), [&](int axis) {
      const auto loop = std::ranges::find(window.axes, axis);
      return loop != window.axes.end() &&
             same(from.extents[axis], to.extents[loop - window.axes.begin()]);
    });
  };
  // Ranks differ where one side has a subscript, which may stand anywhere.
  std::vector<Window> ways{aligned(input.corner, extents.size())};
  if (from.extents.size() != to.extents.size()) {
    const int rank = static_cast<int>(std::min(from.extents.size(), to.extents.size()));
    const std::vector<int> axes = from.axes(rank);
    const std::vector<int> loops = to.axes(rank);
    if (axes.size() == loops.size())
      ways.push_back(paired(input.corner, axes, loops, extents.size()));
    if (const auto other = squeezed(from, to.extents)) ways.push_back(*other);
  }
  auto way = std::ranges::find_if(ways, is_exact);
  if (way == ways.end()) {
    std::rotate(ways.begin(), ways.begin() + 1, ways.end());
    way = std::ranges::find_if(ways, fits);
  }
  if (way == ways.end()) refuse_extents(what, from, to, loc);
  Window window = *way;
  for (size_t loop = 0; loop < extents.size(); ++loop) {
    int& axis = window.axes[loop];
    if (axis != Window::kNone && is_const(from.extents[axis], 1)) axis = Window::kNone;
    if (axis != Window::kNone) extents[loop] = min(extents[loop], from.extents[axis]);
  }
  return window;
}

void refuse_extents(std::string_view what, const Region& a, const Region& b, const Loc& loc) {
  throw CompileError(
      loc, format("{}: the extents {} of `{}` do not match the extents {} of `{}`", what,
                  to_text(a.extents), a.buffer()->name, to_text(b.extents), b.buffer()->name))
      .note(a.buffer()->loc, format("`{}` is declared here", a.buffer()->name))
      .note(b.buffer()->loc, format("`{}` is declared here", b.buffer()->name));
}

}  // namespace tilewright::ascend
