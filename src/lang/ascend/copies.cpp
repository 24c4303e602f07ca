// The operations that move a tile from one buffer to another.
#include <algorithm>

#include "expr/facts.h"
#include "expr/text.h"
#include "lang/ascend/operations.h"
#include "lang/ascend/windows.h"
#include "lang/rules.h"
#include "support/check.h"

namespace tilewright::ascend {
namespace {

struct Pairing {
  std::vector<Expr> extents;
  Window from, to;
};

/// Aligned at the last dimension. A dynamic extent may be 1.
bool may_agree(std::vector<Expr> a, std::vector<Expr> b) {
  const size_t rank = std::max(a.size(), b.size());
  for (auto* extents : {&a, &b}) extents->insert(extents->begin(), rank - extents->size(), 1);
  return std::ranges::equal(a, b, [](const Expr& x, const Expr& y) { return !differ(x, y); });
}

/// Between two operands that both have extents, and so no corner to go by alone.
Pairing pair_regions(std::string_view what, const Operand& from, const Operand& to,
                     const Loc& loc) {
  const Region source = region_of(from);
  const Region target = region_of(to);
  const auto by = [&](const Region& leader) {
    return Pairing{leader.extents, sized(what, from, leader.extents, loc),
                   sized(what, to, leader.extents, loc)};
  };
  if (from.is_buffer != to.is_buffer && source.extents.size() == target.extents.size())
    return by(from.is_buffer ? target : source);

  std::optional<Window> paired = squeezed(source, target.extents);
  if (!paired && may_agree(source.extents, target.extents))
    paired = aligned(from.corner, target.extents.size());
  if (!paired) {
    const Region& slice = from.is_buffer ? target : source;
    const Region& buffer = from.is_buffer ? source : target;
    if (from.is_buffer == to.is_buffer || slice.axes().size() > buffer.axes().size())
      refuse_extents(what, source, target, loc);
    return by(slice);
  }
  Pairing pairing{target.extents, *paired, aligned(to.corner, target.extents.size())};
  for (size_t loop = 0; loop < target.extents.size(); ++loop) {
    const int axis = paired->axes[loop];
    const Expr given = axis == Window::kNone ? 1 : source.extents[axis];
    const int64_t excess = simplify(given - target.extents[loop]).as_int().value_or(0);
    if (from.is_buffer == to.is_buffer && (from.is_buffer ? excess != 0 : excess > 0))
      refuse_extents(what, source, target, loc);
    pairing.extents[loop] = min(given, target.extents[loop]);
  }
  return pairing;
}

Pairing pair(std::string_view what, const Operand& from, const Operand& to, Size size,
             const Loc& loc) {
  if (size.empty() && !from.is_point() && !to.is_point()) return pair_regions(what, from, to, loc);
  if (!size.empty()) return {size, sized(what, from, size, loc), sized(what, to, size, loc)};

  const Operand& point = from.is_point() ? from : to;
  const Region other = region_of(from.is_point() ? to : from);
  size = other.extents;
  const std::vector<int> spread = other.axes();
  for (int i = 0; i < std::ssize(spread) - point.buffer()->rank(); ++i) size[spread[i]] = 1;
  const Window corner = sized(what, point, size, loc);
  const Window rest = aligned(other.corner, size.size());
  return from.is_point() ? Pairing{size, corner, rest} : Pairing{size, rest, corner};
}

void transfer(Builder& builder, const Pairing& pairing,
              FunctionRef<Stmt(const Expr&, const Expr&)> action, const Loc& loc) {
  builder.sweep(
      pairing.extents, pairing.to, {pairing.from},
      [&](const WindowStep& step) { return action(step.target, step.values[0]); }, loc);
}

}  // namespace

void copy(Builder& builder, const Operand& from, const Operand& to, const Size& size, Transfer kind,
          const Loc& loc) {
  const bool adds = kind == Transfer::AddAtomically;
  if (adds) check_atomic(Intrinsic::AtomicAdd, to.buffer(), loc);
  const auto action = [&](const Expr& target, const Expr& given) {
    const Expr kept =
        kind == Transfer::StoreAfterRelu ? max(given, make_zero(given.type())) : given;
    const Expr value = convert(to.buffer()->type, kept, Rounding::Even, loc);
    return adds ? make_call(Intrinsic::AtomicAdd,
                            {target, value, static_cast<int>(MemoryOrder::Relaxed)}, loc)
                : make_store(target, value, loc);
  };
  transfer(builder, pair(adds ? "atomic_add" : "copy", from, to, size, loc), action, loc);
}

void cast(Builder& builder, const Operand& from, const Operand& to, const Size& size,
          Rounding rounding, const Loc& loc) {
  const Type type = to.buffer()->type;
  const auto store = [&](const Expr& target, const Expr& x) {
    return make_store(target,
                      type == f32 && x.type() == f32 ? round_to_whole(x, rounding)
                                                     : convert(type, x, rounding, loc),
                      loc);
  };
  if (!size.empty()) {
    Pairing pairing = pair("vcast", from, to, size, loc);
    for (int& axis : pairing.from.axes) {
      if (axis != Window::kNone && !from.is_point() && is_const(from.extents[axis], 1))
        axis = Window::kNone;
    }
    return transfer(builder, pairing, store, loc);
  }
  Pairing pairing{region_of(to).extents, {}, aligned(to.corner, to.buffer()->shape.size())};
  pairing.from = broadcast("vcast", from, to, pairing.extents, loc);
  transfer(builder, pairing, store, loc);
}

void reshape(Builder& builder, const Operand& from, const Operand& to, const Loc& loc) {
  Region source = region_of(from);
  const Region target = region_of(to);
  if (same(source.corner, target.corner) &&
      std::ranges::equal(source.extents, target.extents, same))
    return;
  const auto count = product(source.extents).as_int();
  if (!count || count != product(target.extents).as_int()) {
    throw CompileError(loc, format("reshape: the extents {} of `{}` and {} of `{}` must hold one "
                                   "constant number of elements",
                                   to_text(source.extents), from.buffer()->name,
                                   to_text(target.extents), to.buffer()->name));
  }
  if (*count == 0) return;
  // A copy has the plain order that a view needs, and keeps the two apart.
  if (!source.is_whole() || !from.buffer()->contiguous() ||
      storage(from.buffer()) == storage(to.buffer())) {
    const Buffer held = builder.allocate(from.buffer()->name, from.buffer()->type, Scope::Fragment,
                                         source.extents, loc);
    copy(builder, source, held, {}, Transfer::Store, loc);
    source = whole(held);
  }
  const auto store = [&](const WindowStep& step) {
    const Expr position = flatten(step.index, target.extents);
    const Expr value = make_load(source.buffer(), unflatten(position, source.extents));
    return make_store(step.target, convert(to.buffer()->type, value, Rounding::Even, loc), loc);
  };
  builder.sweep(target.extents, aligned(to.corner, target.extents.size()), {}, store, loc);
}

}  // namespace tilewright::ascend
