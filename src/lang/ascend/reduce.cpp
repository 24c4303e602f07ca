#include <algorithm>
#include <numeric>

#include "expr/text.h"
#include "lang/ascend/operations.h"
#include "lang/ascend/windows.h"
#include "lang/nest.h"
#include "lang/rules.h"
#include "support/check.h"
#include "support/formats.h"

namespace tilewright::ascend {
namespace {

/// A `Reduce` keeps its source in registers.
constexpr int64_t kMostReducedAtOnce = 16384;

std::vector<bool> mark_reduced(const Buffer& source, const std::vector<int>& dimensions,
                               const Loc& loc) {
  const int rank = source->rank();
  std::vector<bool> is_reduced(rank);
  for (const int dimension : dimensions) {
    if (dimension < -rank || dimension >= rank) {
      throw CompileError(loc, format("reduce: `{}` has {} dimensions, so there is no dimension {}",
                                     source->name, rank, dimension));
    }
    is_reduced[(dimension + rank) % rank] = true;
  }
  if (dimensions.empty()) throw CompileError(loc, "reduce: no dimension is given");
  return is_reduced;
}

/// The source, cut to `size`.
Region limited(Builder& builder, const Operand& source, const Size& size, const Loc& loc) {
  Region region = region_of(source);
  if (!size.empty()) {
    const Window window = sized("reduce", source, size, loc);
    for (size_t loop = 0; loop < size.size(); ++loop) {
      if (window.axes[loop] != Window::kNone) region.extents[window.axes[loop]] = size[loop];
    }
  }
  for (int axis = 0; axis < source.buffer()->rank(); ++axis) {
    Expr& extent = region.extents[axis];
    extent = builder.resolve(builder.bind("", as_index("a size", extent, loc), loc));
  }
  return region;
}

std::vector<Expr> kept_extents(const Region& source, const std::vector<bool>& is_reduced) {
  std::vector<Expr> kept = source.extents;
  for (size_t axis = 0; axis < kept.size(); ++axis) kept[axis] = is_reduced[axis] ? 1 : kept[axis];
  return kept;
}

/// Of `x[k, :, :]` and a result of two dimensions, the program may count only the last two. It does
/// if only then the result has its extents of 1 in the right places.
std::vector<int> own_dimensions(const Region& source, const Region& result,
                                const std::vector<int>& given, const Loc& loc) {
  const int surplus = source.buffer()->rank() - result.buffer()->rank();
  std::vector<int> shifted = given;
  for (int& dimension : shifted) {
    if (surplus <= 0 || dimension >= result.buffer()->rank()) return given;
    dimension += dimension >= 0 ? surplus : 0;
  }
  const auto suits = [&](const std::vector<int>& dimensions) {
    std::vector<int> axes =
        Region{{}, kept_extents(source, mark_reduced(source.buffer(), dimensions, loc))}.axes();
    for (int& axis : axes) axis -= surplus;
    return axes == result.axes();
  };
  return !suits(given) && suits(shifted) ? shifted : given;
}

/// Where the results go, for loops over `kept`.
Window results_of(const Operand& result, const Region& source, const std::vector<Expr>& kept,
                  bool is_sized, const Loc& loc) {
  const Window window = sized("reduce", result, kept, loc);
  const Region to = result.is_point() && is_sized ? whole(result.buffer()) : region_of(result);
  const bool may_be_larger = is_sized || (result.is_buffer && !source.is_whole());
  bool fits = true;
  for (int axis = 0; axis < result.buffer()->rank(); ++axis) {
    const auto loop = std::ranges::find(window.axes, axis);
    const Expr wanted = loop == window.axes.end() ? 1 : kept[loop - window.axes.begin()];
    const int64_t room = simplify(to.extents[axis] - wanted).as_int().value_or(0);
    fits = fits && (room == 0 || (room > 0 && may_be_larger));
  }
  if (fits) return window;
  throw CompileError(
      loc, format("reduce: of `{}` it leaves the extents {}, but `{}` has {}",
                  source.buffer()->name, to_text(kept), result.buffer()->name, to_text(to.extents)))
      .note(result.buffer()->loc, format("`{}` is allocated here", result.buffer()->name));
}

}  // namespace

void reduce(Builder& builder, std::optional<Reduction> kind, const Operand& source,
            const Operand& result, const std::vector<int>& given, const Size& size, bool clear,
            const Loc& loc) {
  Region from = limited(builder, source, size, loc);
  const std::vector<int> dimensions = own_dimensions(from, region_of(result), given, loc);
  const std::vector<bool> is_reduced = mark_reduced(source.buffer(), dimensions, loc);
  const std::vector<Expr> kept = kept_extents(from, is_reduced);
  const Window to = results_of(result, from, kept, !size.empty(), loc);
  const Type declared = result.buffer()->type;
  if (kind >= Reduction::BitAnd && declared.is_float())
    throw CompileError(loc, format("a bitwise reduction needs integers, but `{}` is {}",
                                   result.buffer()->name, declared.name()));

  if (storage(source.buffer()) == storage(result.buffer())) {
    const Buffer held = builder.allocate(source.buffer()->name, source.buffer()->type,
                                         Scope::Fragment, source.buffer()->shape, loc);
    copy(builder, source.buffer(), held, {}, Transfer::Store, loc);
    from.corner = make_address(held, from.corner->args);
  }
  const bool is_plain = kind && dimensions.size() == 1 && from.is_whole() && result.is_buffer &&
                        source.buffer()->scope != Scope::Global &&
                        result.buffer()->scope != Scope::Global &&
                        result.buffer()->elements() == product(kept).as_int() &&
                        source.buffer()->elements() <= kMostReducedAtOnce && !builder.in_parallel();
  if (is_plain) return builder.reduce(*kind, from, result, {dimensions[0], clear}, loc);

  // Each result has a loop of its own.
  const Type wide = summed_as(declared);
  const Reduce op{.result = make_scratch("total", wide, Scope::Local, {1}, loc),
                  .kind = kind.value_or(Reduction::Sum)};
  const auto combine = [&](const Expr& a, const Expr& b) {
    return kind ? op.combine(a, b) : a * b;
  };
  std::vector<Expr> corner = from.corner->args;
  for (Expr& index : corner) index = builder.bind("", index, loc);
  const std::vector<Expr> outer = builder.open_parallel(kept, loc);
  const Expr total = make_load(builder.allocate("total", wide, Scope::Local, {1}, loc), {0});
  builder.store(total, kind ? op.identity() : 1, loc);
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(kept); ++axis) {
    axes.push_back(axis);
    corner[axis] = corner[axis] + (is_reduced[axis] ? builder.open_loop(0, from.extents[axis], 1,
                                                                        LoopKind::Unordered, 0, loc)
                                                    : outer[axis]);
  }
  const Expr element = make_load(from.buffer(), corner);
  builder.open_if(inside(element, axes), loc);
  builder.store(total, combine(total, op.term(element)), loc);
  for (int64_t open = 1 + std::ranges::count(is_reduced, true); open > 0; --open) builder.close();

  const Expr old = load_of(to.at(outer));
  axes.resize(result.buffer()->shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  builder.open_if(inside(old, axes), loc);
  builder.store(old, clear ? total : combine(tilewright::cast(wide, old), total), loc);
  builder.close();
  builder.close();
}

}  // namespace tilewright::ascend
