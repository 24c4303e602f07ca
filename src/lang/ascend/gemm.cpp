#include <algorithm>

#include "expr/facts.h"
#include "expr/text.h"
#include "lang/ascend/operations.h"
#include "lang/ascend/windows.h"
#include "lang/rules.h"
#include "support/check.h"

namespace tilewright::ascend {
namespace {

/// In the order of `size`.
enum Extent : uint8_t { M, K, N };
using Extents = std::array<Expr, 3>;

struct Matrix {
  Operand operand;
  std::array<Extent, 2> sides;  ///< What its rows and its columns count.
  Window window;

  Matrix(const Operand& operand, Extent rows, Extent columns, bool transposed, const Loc& loc)
      : operand(operand),
        sides{transposed ? columns : rows, transposed ? rows : columns},
        window{operand.corner, region_of(operand).axes(2)} {
    if (window.axes.size() == 2) return;
    throw CompileError(loc, format("gemm: `{}` has the extents {}, which are not those of a matrix",
                                   operand.buffer()->name, to_text(region_of(operand).extents)));
  }

  std::vector<Expr> own(const Extents& extents) const {
    return {extents[sides[0]], extents[sides[1]]};
  }
  /// What the program has named of a side, or for a point, all that its buffer has.
  Expr extent(int side) const {
    return (operand.is_point() ? operand.buffer()->shape : operand.extents)[window.axes[side]];
  }
  Region region(const Extents& extents) const {
    Region part{window.corner, std::vector<Expr>(window.buffer()->shape.size(), 1)};
    for (const int side : {0, 1}) part.extents[window.axes[side]] = extents[sides[side]];
    return part;
  }
  Expr holds(const Extents& extents) const {
    const Region part = region(extents);
    Expr condition = true;
    for (const int axis : window.axes) {
      const Expr& first = part.corner->args[axis];
      condition =
          condition && first >= 0 && first + part.extents[axis] <= part.buffer()->shape[axis];
    }
    return condition;
  }
};

using Matrices = std::array<Matrix, 3>;

/// Those of the operands that are not points, which must agree.
Extents own_extents(const Matrices& matrices, const Loc& loc) {
  Extents extents;
  std::array<const Matrix*, 3> givers{};
  for (const Matrix& matrix : matrices) {
    for (int side = 0; side < 2 && !matrix.operand.is_point(); ++side) {
      Expr& known = extents[matrix.sides[side]];
      const Matrix*& giver = givers[matrix.sides[side]];
      if (giver != nullptr && giver->operand.is_buffer == matrix.operand.is_buffer &&
          differ(known, matrix.extent(side))) {
        throw CompileError(
            loc, format("gemm: `{}` gives {} the extent {}, but `{}` gives it {}",
                        giver->window.buffer()->name, "MKN"[matrix.sides[side]], known.str(),
                        matrix.window.buffer()->name, matrix.extent(side).str()))
            .note(matrix.window.buffer()->loc,
                  format("`{}` is allocated here", matrix.window.buffer()->name))
            .hint(
                "A is M x K and B is K x N; set `a_transpose` or `b_transpose` for one stored the "
                "other way");
      }
      known = giver == nullptr ? matrix.extent(side) : min(known, matrix.extent(side));
      giver = &matrix;
    }
  }
  if (std::ranges::count(givers, nullptr) == 0) return extents;
  throw CompileError(loc, "gemm: operands that are points need a `size`");
}

/// The most that the extents can be.
Extents bound(const Extents& extents, const Matrices& matrices, const Loc& loc) {
  Extents most = extents;
  for (Expr& extent : most) extent = std::min<int64_t>(Facts().bounds(extent).high, INT32_MAX);
  for (const Matrix& matrix : matrices) {
    const Buffer& buffer = matrix.window.buffer();
    for (int side = 0; side < 2 && buffer->scope != Scope::Global; ++side) {
      const Extent which = matrix.sides[side];
      const Expr& room = buffer->shape[matrix.window.axes[side]];
      if (extents[which].as_int() > room.as_int()) {
        throw CompileError(loc, format("gemm: {} is {}, but `{}` has only {} {}", "MKN"[which],
                                       extents[which].str(), buffer->name, room.str(),
                                       side == 0 ? "rows" : "columns"))
            .note(buffer->loc, format("`{}` is allocated here", buffer->name))
            .hint("`size` is [M, K, N]");
      }
      most[which] = min(most[which], room);
    }
  }
  return most;
}

/// Multiplies tiles of the greatest extents, whose surplus is zero, and keeps a part of the result.
void multiply_padded(Builder& builder, const Matrices& matrices, const Extents& extents,
                     const Extents& most, GemmFlags flags, const Loc& loc) {
  const auto make_tile = [&](const Matrix& like, Type type) {
    return builder.allocate(like.window.buffer()->name + "_padded", type, Scope::Fragment,
                            like.own(most), loc);
  };
  const auto padded = [&](const Matrix& matrix) -> Operand {
    const std::vector<Expr> live = matrix.own(extents);
    if (same(extents[K], most[K]) && is_const(builder.resolve(matrix.holds(most)), 1))
      return matrix.region(most);
    const Buffer tile = make_tile(matrix, matrix.window.buffer()->type);
    const auto store = [&](const WindowStep& step) {
      const Expr is_live = step.index[0] < live[0] && step.index[1] < live[1];
      return make_store(step.target, select(is_live, step.values[0], make_zero(tile->type)), loc);
    };
    builder.sweep(tile->shape, aligned(whole(tile).corner, 2), {matrix.window}, store, loc);
    return tile;
  };
  const auto& [a, b, c] = matrices;
  const Type type = c.window.buffer()->type;
  const Buffer sum = make_tile(c, type.is_float() && type.bits < 32 ? f32 : type);
  const Expr clear = std::exchange(flags.clear, true);
  const Operand left = padded(a);
  builder.gemm(left, padded(b), sum, flags, loc);
  const auto add = [&](const WindowStep& step) {
    return make_store(step.target,
                      select(clear, step.values[0], load_of(step.target) + step.values[0]), loc);
  };
  builder.sweep(c.own(extents), c.window, {aligned(whole(sum).corner, 2)}, add, loc);
}

}  // namespace

void gemm(Builder& builder, const Operand& a, const Operand& b, const Operand& c, const Size& size,
          const GemmFlags& given, const Loc& loc) {
  const Matrices matrices{Matrix(a, M, K, given.transpose_a, loc),
                          Matrix(b, K, N, given.transpose_b, loc), Matrix(c, M, N, false, loc)};
  if (!size.empty() && size.size() != 3)
    throw CompileError(loc, format("gemm: `size` is [M, K, N], not {}", to_text(size)));
  Extents extents = size.empty() ? own_extents(matrices, loc) : Extents{size[M], size[K], size[N]};
  for (Expr& extent : extents)
    extent = builder.resolve(builder.bind("", as_index("a size", extent, loc), loc));
  Extents most = bound(extents, matrices, loc);
  if (constant(most[M]) <= 0 || constant(most[N]) <= 0) return;
  most[K] = max(most[K], 1);
  GemmFlags flags = given;
  flags.clear = builder.bind("", tilewright::cast(boolean, given.clear), loc);

  // Lowering drops the side that it can rule out, as it can wherever the tiles divide the tensors.
  Expr is_full = true;
  for (const Extent which : {M, K, N}) is_full = is_full && extents[which] >= most[which];
  for (const Matrix& matrix : matrices) is_full = is_full && matrix.holds(most);
  is_full = builder.resolve(is_full);
  if (is_const(is_full, 0)) return multiply_padded(builder, matrices, extents, most, flags, loc);
  if (!is_const(is_full, 1)) builder.open_if(is_full, loc);
  builder.gemm(matrices[0].region(most), matrices[1].region(most), matrices[2].region(most), flags,
               loc);
  if (is_const(is_full, 1)) return;
  builder.open_else();
  multiply_padded(builder, matrices, extents, most, flags, loc);
  builder.close();
}

}  // namespace tilewright::ascend
