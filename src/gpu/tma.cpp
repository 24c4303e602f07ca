// The rules are those of `cuTensorMapEncodeTiled`, and of PTX, "Tensor Tiled Mode".
#include "gpu/tma.h"

#include <numeric>

#include "layout/panels.h"
#include "passes/tile_rewrites.h"

namespace tilewright {
namespace {

constexpr int64_t kLongestSide = 256;
constexpr int64_t kMostBoxes = 64;

/// The largest divisor of `extent` that is a side of a box and a multiple of `unit`; else 0.
int64_t box_side(int64_t extent, int64_t unit) {
  if (extent <= kLongestSide) return extent;
  int64_t side = kLongestSide / unit * unit;
  while (side > 0 && extent % side != 0) side -= unit;
  return side;
}

}  // namespace

std::optional<Region> as_box(const Parallel& loop, const Expr& access, const Facts& facts) {
  std::vector<Expr> corner(indices(access).begin(), indices(access).end());
  std::vector<Expr> extents(corner.size(), 1);
  size_t axis = 0;
  for (size_t i = 0; i < loop.vars.size(); ++i) {
    if (!loop.extents[i].as_int()) return std::nullopt;
    if (is_const(loop.extents[i], 1)) continue;
    while (axis < corner.size() && !uses(corner[axis], loop.vars[i])) ++axis;
    if (axis == corner.size()) return std::nullopt;
    corner[axis] = facts.simplify(corner[axis] - loop.vars[i]);
    extents[axis++] = loop.extents[i];
  }
  const Expr address = make_address(access->buffer, std::move(corner));
  if (std::ranges::any_of(loop.vars, [&](const Expr& var) { return uses(address, var); }))
    return std::nullopt;
  return Region{address, std::move(extents)};
}

std::optional<TensorMap> map_tensor(const Expr& corner, int row_axis, int64_t rows, int64_t columns,
                                    int swizzle_bytes, bool stores, const Context& context,
                                    const Facts& facts) {
  const Buffer& tensor = corner->buffer;
  const int bits = tensor->type.total_bits();
  if (!context.gpu.is_hopper() || !context.options.tma || !context.is_aligned(tensor) ||
      tensor->rank() > 5 || bits < 8 || bits > 64 || columns * bits % 128 != 0 ||
      !facts.proves(tensor->strides.back() == 1) ||
      !facts.proves_multiple(corner->args.back(), 128 / bits)) {
    return std::nullopt;
  }
  // A store clips a row only at a multiple of 16 bytes.
  if (stores && !facts.proves_multiple(tensor->shape.back(), 128 / bits)) return std::nullopt;
  TensorMap map{storage(tensor), bits / 8, {}, {}, {}, swizzle_bytes};
  for (int axis = tensor->rank(); axis-- > 0;) {
    const Expr& index = corner->args[axis];
    const Expr& stride = tensor->strides[axis];
    if (!facts.proves(tensor->shape[axis] > 0) || !facts.bounds(tensor->shape[axis]).fits_i32() ||
        !facts.bounds(index).fits_i32() || (stores && !facts.proves(index >= 0))) {
      return std::nullopt;
    }
    map.extents.push_back(tensor->shape[axis]);
    map.box.push_back(
        static_cast<int>(axis + 1 == tensor->rank() ? columns : (axis == row_axis ? rows : 1)));
    if (axis + 1 == tensor->rank()) continue;
    const bool matters = !is_const(tensor->shape[axis], 1);
    if (matters && (!facts.proves_multiple(stride, 128 / bits) || !facts.proves(stride > 0)))
      return std::nullopt;
    map.strides_bytes.push_back(matters ? cast(i64, stride) * (bits / 8) : make_int(i64, 16));
  }
  return map;
}

Expr intern(const TensorMap& map, std::vector<TensorMap>& maps) {
  const auto found = std::ranges::find_if(maps, [&](const TensorMap& other) {
    return other.tensor == map.tensor && other.box == map.box &&
           other.element_bytes == map.element_bytes && other.swizzle_bytes == map.swizzle_bytes &&
           std::ranges::equal(other.extents, map.extents, same);
  });
  const int64_t position = found - maps.begin();
  if (found == maps.end()) maps.push_back(map);
  return position;
}

std::vector<Expr> tma_coordinates(const Expr& address) {
  std::vector<Expr> coordinates;
  for (const Expr& index : indices(address))
    coordinates.insert(coordinates.begin(), cast(i32, index));
  return coordinates;
}

Block TmaCopy::issue(const Expr& barrier, std::vector<TensorMap>& maps, const Loc& loc,
                     const std::optional<Multicast>& cast_to) const {
  std::vector<Expr> args{intern(map, maps), unswizzled(shared)};
  if (!stores) args.push_back(barrier);
  if (cast_to) args.push_back(cast_to->ranks);
  for (const Expr& coordinate : tma_coordinates(global)) args.push_back(coordinate);
  const Intrinsic load = cast_to ? Intrinsic::TmaMulticast : Intrinsic::TmaLoad;
  const Call one{.intrinsic = stores ? Intrinsic::TmaStore : load,
                 .args = std::move(args),
                 .eviction = eviction,
                 .by_hand = by_hand};
  Block body{{one, loc}};
  if (cast_to) {
    const auto& [ranks, own] = *cast_to;
    const Expr is_even = std::accumulate(vars.begin(), vars.end(), Expr(0)) % 2 == 0;
    body = {{If{select(is_even, (ranks & (own - 1)) == 0, ranks < 2 * own), body}, loc}};
  }
  return serial_nest(vars, extents, body, LoopKind::Unrolled, loc);
}

std::optional<TmaCopy> as_tma_copy(const Stmt& stmt, const Context& context, const Facts& facts) {
  const Store* store = only_store(stmt);
  if (store == nullptr || store->value->op != Op::Load || !stmt.as<Parallel>()->allow_tma)
    return std::nullopt;
  const bool stores = store->target->buffer->scope == Scope::Global;
  if (stmt.as<Parallel>()->given) return std::nullopt;
  const auto global = as_box(*stmt.as<Parallel>(), stores ? store->target : store->value, facts);
  const auto shared = as_box(*stmt.as<Parallel>(), stores ? store->value : store->target, facts);
  if (!global || !shared || global->buffer()->scope != Scope::Global ||
      shared->buffer()->scope != Scope::Shared ||
      (!stores && !context.is_constant(global->buffer()))) {
    return std::nullopt;
  }
  const Buffer& tile = shared->buffer();
  for (int axis = 0; axis < tile->rank(); ++axis) {
    // Threads stray element by element, which the simulator can name.
    if (facts.proves(shared->corner->args[axis] + shared->extents[axis] > tile->shape[axis]))
      return std::nullopt;
  }
  const std::vector<int> outer = global->axes();
  const std::vector<int> inner = shared->axes();
  if (inner.empty() || inner.back() + 1 != tile->rank() ||
      outer.back() + 1 != global->buffer()->rank())
    return std::nullopt;

  const int64_t element_bytes = tile->type.bytes();
  const int width = storage(tile)->panels.width_bytes;
  const int64_t all_columns = constant(shared->extents.back());
  const int64_t columns =
      width != 0 ? width / element_bytes : box_side(all_columns, 128 / element_bytes);
  if (columns == 0 || all_columns % columns != 0 || (width != 0 && !is_panelled_matrix(tile)))
    return std::nullopt;
  // The rows of a box land one after another.
  const size_t count = inner.size();
  const bool has_rows = count > 1 && inner[count - 2] + 2 == tile->rank() &&
                        (width != 0 || is_const(tile->shape.back(), columns));
  int64_t rows = has_rows ? box_side(constant(shared->extents[tile->rank() - 2]), 8) : 1;
  if (rows == 0) return std::nullopt;
  // Two blocks share the work of a multicast.
  const bool is_one_box = rows * columns == constant(product(shared->extents));
  if (stmt.as<Parallel>()->multicast.defined() && is_one_box && width != 0 && rows % 16 == 0)
    rows /= 2;

  TmaCopy copy{.stores = stores,
               .bytes = constant(product(shared->extents)) * element_bytes,
               .eviction = stmt.as<Parallel>()->eviction,
               .by_hand = stmt.as<Parallel>()->completion > Completion::Barrier};
  Facts known = facts;
  std::vector<Expr> steps;
  for (size_t i = 0; i < count; ++i) {
    const int64_t side = i + 1 == count ? columns : (i + 2 == count ? rows : 1);
    copy.vars.push_back(make_var("box"));
    copy.extents.emplace_back(constant(shared->extents[inner[i]]) / side);
    known.add_range(copy.vars.back(), copy.extents.back());
    steps.push_back(copy.vars.back() * side);
  }
  copy.global = known.simplify(global->at(outer, steps));
  copy.shared = known.simplify(shared->at(inner, steps));
  const auto map = map_tensor(copy.global, has_rows ? outer[count - 2] : -1, rows, columns, width,
                              stores, context, known);
  if (!map || constant(product(copy.extents)) > kMostBoxes ||
      (width != 0 && !known.proves_multiple(copy.shared->args.back(), columns)) ||
      !known.proves_multiple(offset(unswizzled(copy.shared)), 128 / element_bytes)) {
    return std::nullopt;
  }
  copy.map = *map;
  return copy;
}

}  // namespace tilewright
