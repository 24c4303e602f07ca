#include "ir/stmt.h"

#include <algorithm>
#include <array>

namespace tilewright {
namespace {

Expr matrix_at(const Region& region, const Expr& row, const Expr& column) {
  return region.at(region.axes(2), std::array{row, column});
}

}  // namespace

std::vector<int> Region::axes(int at_least) const {
  const auto is_unit = [](const Expr& extent) { return is_const(extent, 1); };
  int64_t missing = at_least - std::ssize(extents) + std::ranges::count_if(extents, is_unit);
  std::vector<int> found;
  for (int axis = static_cast<int>(extents.size()); axis-- > 0;) {
    if (!is_unit(extents[axis]) || missing-- > 0) found.insert(found.begin(), axis);
  }
  return found;
}

Expr Region::at(const std::vector<int>& along, std::span<const Expr> steps) const {
  std::vector<Expr> index = corner->args;
  for (size_t i = 0; i < along.size(); ++i) index[along[i]] = index[along[i]] + steps[i];
  return make_address(buffer(), std::move(index));
}

bool Region::is_whole() const {
  return std::ranges::equal(extents, buffer()->shape, same) &&
         std::ranges::all_of(corner->args, [](const Expr& index) { return is_const(index, 0); });
}

Region whole(const Buffer& buffer) {
  return {make_address(buffer, std::vector<Expr>(buffer->shape.size(), 0)), buffer->shape};
}

Expr Gemm::a_at(const Expr& m, const Expr& k) const {
  return transpose_a ? matrix_at(a, k, m) : matrix_at(a, m, k);
}

Expr Gemm::b_at(const Expr& k, const Expr& n) const {
  return transpose_b ? matrix_at(b, n, k) : matrix_at(b, k, n);
}

Expr Gemm::c_at(const Expr& m, const Expr& n) const { return matrix_at(c, m, n); }

Expr identity(Reduction kind, Type type) {
  if (kind == Reduction::BitAnd) return ~make_zero(type);
  if (kind == Reduction::Max) return type.is_float() ? cast(type, -infinity(f32)) : min_value(type);
  if (kind == Reduction::Min) return type.is_float() ? infinity(type) : max_value(type);
  return make_zero(type);
}

Expr Reduce::term(const Expr& element) const {
  const Expr value = cast(result->type, element);
  return kind == Reduction::AbsSum || kind == Reduction::AbsMax ? abs(value) : value;
}

Expr Reduce::combine(const Expr& a, const Expr& b) const {
  if (kind == Reduction::BitAnd) return a & b;
  if (kind == Reduction::BitOr) return a | b;
  if (kind == Reduction::BitXor) return a ^ b;
  if (kind == Reduction::Sum || kind == Reduction::AbsSum) return cast(a.type(), a + b);
  Expr best = kind == Reduction::Min ? min(a, b) : max(a, b);
  if (propagate_nan) best = select(is_nan(a) || is_nan(b), cast(best.type(), a + b), best);
  return cast(a.type(), best);
}

Stmt make_call(Intrinsic intrinsic, std::vector<Expr> args, const Loc& loc, Expr result) {
  return {Call{intrinsic, std::move(args), std::move(result)}, loc};
}

Stmt make_store(const Expr& access, const Expr& value, const Loc& loc) {
  return {Store{address_of(access), cast(access->buffer->type, value)}, loc};
}

Block serial_nest(const std::vector<Expr>& vars, const std::vector<Expr>& extents, Block body,
                  LoopKind kind, const Loc& loc) {
  for (size_t i = vars.size(); i-- > 0;)
    body = {{For{vars[i], extents[i], std::move(body), kind}, loc}};
  return body;
}

void append(Block& block, const Block& more) {
  block.insert(block.end(), more.begin(), more.end());
}

}  // namespace tilewright
