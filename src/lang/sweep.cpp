// The most general tile operation: a loop over windows into any buffers.
#include <algorithm>

#include "lang/builder.h"
#include "lang/limits.h"
#include "lang/nest.h"
#include "lang/rules.h"
#include "support/check.h"

namespace tilewright {
namespace {

std::vector<int> moving_axes(const Window& window) {
  std::vector<int> axes = window.axes;
  std::erase(axes, Window::kNone);
  return axes;
}

/// The fewest steps of a loop that cover one of the tiles that it walks, if it walks any.
Expr tile_bound(const std::vector<Window>& windows, size_t loop) {
  Expr bound;
  for (const Window& window : windows) {
    const int axis = window.axes[loop];
    if (axis == Window::kNone || window.buffer()->scope == Scope::Global) continue;
    const Expr& extent = window.buffer()->shape[axis];
    bound = bound.defined() ? max(bound, extent) : extent;
    if (&window == &windows.front()) break;  // Nothing is done outside the target.
  }
  return bound;
}

Expr reach(const Window& window, int axis, const std::vector<Expr>& extents) {
  const auto loop = std::ranges::find(window.axes, axis);
  return loop == window.axes.end() ? 1 : extents[loop - window.axes.begin()];
}

/// Whether one step may write what another reads.
bool interfere(const Window& target, const Window& source, const std::vector<Expr>& extents) {
  if (storage(target.buffer()) != storage(source.buffer())) return false;
  if (target.buffer() != source.buffer()) return true;
  if (same(target.corner, source.corner) && target.axes == source.axes) return false;
  for (int axis = 0; axis < target.buffer()->rank(); ++axis) {
    const Expr gap = source.corner->args[axis] - target.corner->args[axis];
    if (Facts().proves(gap >= reach(target, axis, extents) || -gap >= reach(source, axis, extents)))
      return false;
  }
  return true;
}

}  // namespace

Expr Window::at(std::span<const Expr> steps) const {
  std::vector<Expr> index = corner->args;
  for (size_t loop = 0; loop < axes.size(); ++loop) {
    if (axes[loop] != kNone) index[axes[loop]] = index[axes[loop]] + steps[loop];
  }
  return make_address(buffer(), std::move(index));
}

Window Builder::set_aside(const Window& source, const std::vector<Expr>& extents, const Loc& loc) {
  std::vector<Expr> read = extents;
  std::vector<Expr> shape = extents;
  Window held{{}, source.axes};
  for (size_t loop = 0; loop < extents.size(); ++loop) {
    const int axis = source.axes[loop];
    if (axis == Window::kNone) {
      read[loop] = shape[loop] = 1;
      continue;
    }
    held.axes[loop] = static_cast<int>(loop);
    const Expr most = Facts().bounds(extents[loop]).high;
    if (!extents[loop].as_int())
      shape[loop] = narrowest(simplify(min(most, source.buffer()->shape[axis])));
    if (Facts().bounds(shape[loop]).high >= kLargestTile) {
      throw CompileError(loc, format("the parts of `{}` that this reads and writes may overlap, "
                                     "and have no constant bound",
                                     source.buffer()->name))
          .hint("go through a tile of the block");
    }
    shape[loop] = Facts().bounds(shape[loop]).high;
  }
  held.corner =
      whole(allocate(source.buffer()->name, source.buffer()->type, Scope::Fragment, shape, loc))
          .corner;
  sweep(
      read, held, {source},
      [&](const WindowStep& step) { return make_store(step.target, step.values[0], loc); }, loc);
  return held;
}

void Builder::sweep(const std::vector<Expr>& given, Window target, std::vector<Window> sources,
                    FunctionRef<Stmt(const WindowStep&)> action, const Loc& loc) {
  kernel("a tile operation", loc);
  std::vector<Expr> extents;
  for (const Expr& extent : given)
    extents.push_back(resolve(settle(as_index("a size", extent, loc), loc)));
  if (std::ranges::any_of(extents, [](const Expr& e) { return e.as_int().value_or(1) <= 0; }))
    return;

  std::vector<Window> windows{std::move(target)};
  std::ranges::move(sources, std::back_inserter(windows));
  for (Window& window : windows) {
    window.corner = resolve(settled({window.corner}, loc).corner);
    for (size_t loop = 0; loop < extents.size(); ++loop) {
      if (is_const(extents[loop], 1)) window.axes[loop] = Window::kNone;
    }
    if (&window != &windows.front() && interfere(windows.front(), window, extents))
      window = set_aside(window, extents, loc);
  }

  Nest nest;
  WindowStep step;
  for (size_t loop = 0; loop < extents.size(); ++loop) {
    const bool is_idle =
        is_const(extents[loop], 1) && (loop + 1 < extents.size() || !nest.vars.empty());
    if (!is_idle) nest.add(extents[loop], tile_bound(windows, loop));
    step.index.push_back(is_const(extents[loop], 1) ? 0 : nest.vars.back());
  }
  step.target = windows.front().at(step.index);
  for (const Window& source : std::span(windows).subspan(1)) {
    const Expr read = source.at(step.index);
    const Type type = source.buffer()->type;
    step.values.push_back(fold(
        Op::Select, type,
        {nest.facts.simplify(inside(read, moving_axes(source))), load_of(read), make_zero(type)}));
  }
  const auto is_local = [](const Window& w) { return w.buffer()->scope == Scope::Local; };
  emit_nest(nest.vars, nest.extents,
            nest.guarded(inside(step.target, moving_axes(windows.front())), action(step)),
            std::ranges::any_of(windows, is_local), true);
}

}  // namespace tilewright
