#include "gpu/order_tiles.h"

#include <cmath>

#include "passes/dependence.h"

namespace tilewright {
namespace {

/// Blocks that run together, on the GPUs that we know. Only the band's height depends on it.
constexpr double kWave = 132;

Dependence dependence_on(const Expr& block_index, const Block& body) { return {body, block_index}; }

bool mentions(const Stmt& stmt, const Expr& var, const Block& body) {
  // The variables that take their values from `var`.
  std::set<const ExprNode*> derived{var.get()};
  const auto reaches = [&](const Expr& e) {
    return any_node(e, [&](const Expr& n) { return derived.contains(n.get()); });
  };
  walk(body, [&](const Stmt& s) {
    if (const auto* let = s.as<Let>(); let != nullptr && reaches(let->value))
      derived.insert(let->var.get());
  });
  return any_stmt({stmt}, [&](const Stmt& s) {
    bool found = false;
    for_each_expr(s, [&](const Expr& e) { found = found || reaches(e); });
    return found;
  });
}

/// How many rows of the grid make a band; 0 if bands are of no use.
int64_t band_height(const Launch& kernel) {
  if (kernel.grid.size() < 2 || !contains<Gemm>(kernel.body)) return 0;
  double by_column = 0;
  double by_row = 0;
  walk(kernel.body, [&](const Stmt& outer) {
    if (outer.as<For>() == nullptr) return;
    for (const Stmt& stmt : outer.as<For>()->body) {
      const auto* loop = stmt.as<Parallel>();
      const auto reads = effects({stmt}).reads;
      if (loop == nullptr ||
          std::ranges::none_of(reads, [](const Buffer& b) { return b->scope == Scope::Global; }))
        continue;
      const bool x = mentions(stmt, kernel.block[0], kernel.body);
      const bool y = mentions(stmt, kernel.block[1], kernel.body);
      if (x != y)
        (x ? by_column : by_row) +=
            static_cast<double>(product(loop->extents).as_int().value_or(0));
    }
  });
  if (by_column == 0 || by_row == 0) return 0;
  // A wave of h rows reads h * by_row + kWave / h * by_column, which is least here.
  return std::max<int64_t>(1, std::llround(std::sqrt(kWave * by_column / by_row) / 4) * 4);
}

/// How the amount of work differs between blocks.
struct Imbalance {
  bool unknown = false;
  std::optional<size_t> axis;  ///< It grows or shrinks along this dimension of the grid.
};

Imbalance find_imbalance(const Launch& kernel) {
  Imbalance result;
  const Dependence on_data(kernel.body, kernel.thread,
                           [](const Buffer& b) { return b->scope != Scope::Local; });
  walk(kernel.body, [&](const Stmt& stmt) {
    // A block that waits for another must not wait for one that comes later in the same block.
    result.unknown |= stmt.as<While>() != nullptr;
    if ((stmt.as<For>() == nullptr && stmt.as<If>() == nullptr) || !contains<Gemm>({stmt})) return;
    result.unknown |= on_data.steers(stmt);
    for (size_t axis = 0; axis < kernel.block.size(); ++axis) {
      if (!dependence_on(kernel.block[axis], kernel.body).steers(stmt)) continue;
      result.unknown |= result.axis.value_or(axis) != axis || stmt.as<If>() != nullptr;
      result.axis = axis;
    }
  });
  return result;
}

/// The index in each dimension of the block that comes `position`th.
std::vector<Expr> block_at(const Expr& position, const std::vector<Expr>& grid, int64_t band) {
  std::vector<Expr> index = unflatten(position, std::vector<Expr>(grid.rbegin(), grid.rend()));
  std::ranges::reverse(index);
  if (band == 0) return index;
  const Expr in_plane = grid.size() > 2 ? position % (grid[0] * grid[1]) : position;
  const Expr top = in_plane / (grid[0] * band) * band;
  const Expr in_band = in_plane % (grid[0] * band);
  const Expr height = grid[1].as_int().value_or(1) % band == 0 && grid[1].as_int()
                          ? band
                          : min(grid[1] - top, band);
  index[0] = in_band / height;
  index[1] = top + in_band % height;
  return index;
}

}  // namespace

void order_tiles(Launch& kernel, bool may_persist, const Context& context) {
  const Imbalance imbalance = may_persist ? find_imbalance(kernel) : Imbalance{};
  const bool persists = may_persist && !imbalance.unknown && context.options.implicit_barriers;
  const std::optional<size_t> paired = persists ? imbalance.axis : std::nullopt;
  const int64_t band = band_height(kernel);
  if (!persists && band == 0) return;
  if (band != 0) context.choose(kernel.loc, Form::BandedTiles);
  if (persists) context.choose(kernel.loc, Form::PersistentTiles);
  if (paired) context.choose(kernel.loc, Form::PairedTiles);

  // Where the work grows along a dimension, a block takes a light tile after each heavy one.
  const Loc& loc = kernel.loc;
  std::vector<Expr> grid = kernel.grid;
  if (paired) grid[*paired] = (grid[*paired] + 1) / 2;
  Expr count = 1;
  for (const Expr& extent : grid) count = count * max(extent, 0);
  count = simplify(count);

  const Expr block = make_var("block");
  const Expr round = make_var("round");
  kernel.resident = persists ? make_var("resident") : Expr();
  const Expr blocks = persists ? min(count, kernel.resident) : count;
  const Expr position = make_var("tile");
  std::vector<Expr> index = block_at(position, grid, band);
  Expr is_new = true;
  if (paired) {
    const Expr mirrored = kernel.grid[*paired] - 1 - index[*paired];
    is_new = round % 2 == 0 || mirrored != index[*paired];
    index[*paired] = select(round % 2 == 0, mirrored, index[*paired]);
  }
  Block tile;
  for (size_t i = 0; i < index.size(); ++i) {
    tile.emplace_back(Let{kernel.block[i], index[i], true}, loc);
    tile.push_back(make_call(Intrinsic::Assume,
                             {kernel.block[i] >= 0 && kernel.block[i] < kernel.grid[i]}, loc));
  }
  append(tile, kernel.body);
  Block body{
      {Let{position, persists ? (paired ? round / 2 : round) * blocks + block : block, true}, loc},
      make_call(Intrinsic::Assume, {position >= 0}, loc),
      {If{is_new, std::move(tile)}, loc}};
  if (persists) {
    const Expr rounds = (count - block + blocks - 1) / blocks * (paired ? 2 : 1);
    body = {{For{round, rounds, std::move(body), LoopKind::Tiles}, loc}};
  }
  kernel.body = std::move(body);
  kernel.grid = {blocks};
  kernel.block = {block};
}

}  // namespace tilewright
