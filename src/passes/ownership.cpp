#include "passes/ownership.h"

#include "expr/tabulate.h"

namespace tilewright {
namespace {

std::vector<int64_t> extents_of(const Parallel& loop) {
  std::vector<int64_t> extents;
  for (const Expr& extent : loop.extents) extents.push_back(constant(extent));
  return extents;
}

/// The flat index that `access` names, with whatever is not a variable of the loop taken as 0.
Expr flat_index(const Parallel& loop, const Expr& access) {
  const Expr flat = flatten(indices(access), access->buffer->shape);
  return rewrite(flat, [&](const Expr& node) {
    const bool is_foreign =
        node->op == Op::Var &&
        std::ranges::none_of(loop.vars, [&](const Expr& v) { return same(v, node); });
    return is_foreign ? make_zero(node.type()) : node;
  });
}

std::optional<Table> elements_by_iteration(const Parallel& loop, const Expr& access) {
  std::vector<Axis> grid;
  for (size_t i = 0; i < loop.vars.size(); ++i)
    grid.push_back({loop.vars[i], constant(loop.extents[i])});
  return tabulate(flat_index(loop, access), grid);
}

/// Whether iteration `i` accesses element `i`, which needs no table.
bool is_identity(const Parallel& loop, const Expr& access) {
  if (!std::ranges::equal(loop.extents, access->buffer->shape, same)) return false;
  for (size_t i = 0; i < loop.vars.size(); ++i) {
    if (!same(loop.vars[i], access->args[i]) && !is_const(loop.extents[i], 1)) return false;
  }
  return true;
}

}  // namespace

Iteration iteration_at(const Parallel& loop, const Layout& layout, const Expr& thread,
                       const Expr& slot) {
  const std::vector<Expr> coordinates = layout.coordinates(thread, slot);
  const std::vector<Expr> index = layout.to_index(coordinates, loop.extents);
  Iteration iteration{{}, layout.is_real(coordinates)};
  for (size_t i = 0; i < index.size(); ++i) {
    iteration.bindings.push_back({loop.vars[i], is_const(loop.extents[i], 1) ? 0 : index[i]});
  }
  return iteration;
}

bool holds_all(const Parallel& loop, const Layout& of_loop, const Expr& access,
               const Layout& of_fragment, const Facts& facts) {
  if (of_loop == of_fragment && is_identity(loop, access)) return true;
  std::vector<Axis> grid{{make_var("thread"), of_loop.thread_count()},
                         {make_var("slot"), of_loop.slots()}};
  const Iteration iteration = iteration_at(loop, of_loop, grid[0].var, grid[1].var);
  Facts known = facts;
  for (const Axis& axis : grid) known.add_range(axis.var, axis.count);
  const Expr element = substitute(access, iteration.bindings);
  const Expr held =
      known.with(iteration.is_real)
          .simplify(of_fragment.holds(
              grid[0].var, of_fragment.from_index(indices(element), element->buffer->shape)));
  if (const auto decided = held.as_int()) return *decided != 0;

  for_each_node(held, [&](const Expr& node) {
    const auto names = [&](const Axis& axis) { return same(axis.var, node); };
    if (node->op != Op::Var || std::ranges::any_of(grid, names)) return;
    const Interval range = known.bounds(node);
    if (range.fits_i32()) grid.push_back({node, range.high - range.low + 1, range.low});
  });
  const std::optional<Table> table = tabulate(held || !iteration.is_real, grid);
  return table && std::ranges::find(*table, 0) == table->end();
}

std::optional<Layout> fragment_layout_for(const Parallel& loop, const Layout& of_loop,
                                          const Expr& access) {
  if (is_identity(loop, access)) return of_loop;
  const std::optional<Table> elements = elements_by_iteration(loop, access);
  if (!elements) return std::nullopt;
  return transfer_layout(of_loop, access->buffer->extents(),
                         [&](int64_t iteration) { return std::optional((*elements)[iteration]); });
}

std::optional<Layout> loop_layout_for(const Parallel& loop, const Expr& access,
                                      const Layout& of_fragment) {
  const std::vector<int64_t> extents = extents_of(loop);
  if (is_identity(loop, access) && of_fragment.shape == extents) return of_fragment;
  const int64_t size = access->buffer->elements();
  if (constant(product(loop.extents)) > size) return std::nullopt;
  const std::optional<Table> elements = elements_by_iteration(loop, access);
  if (!elements) return std::nullopt;
  std::vector<std::optional<int64_t>> iterations(size);
  for (int64_t i = 0; i < std::ssize(*elements); ++i) {
    const int64_t element = (*elements)[i];
    if (element < 0 || element >= size) continue;
    if (iterations[element]) return std::nullopt;
    iterations[element] = i;
  }
  const std::optional<Layout> layout =
      transfer_layout(of_fragment, extents, [&](int64_t element) { return iterations[element]; });
  return layout || !is_identity(loop, access) ? layout : of_fragment;
}

Grain grain_of(const Parallel& loop) {
  Grain grain{static_cast<int>(loop.vars.size()) - 1};
  int64_t best = 0;
  for (const Access& access : accesses(loop.body)) {
    const Buffer& buffer = access.buffer();
    if (!buffer->in_memory()) continue;
    const Linear last = read_linear(indices(access.element).back());
    const int bits = buffer->type.total_bits();
    const int64_t vector = std::max(1, 128 / bits);
    const bool is_global = buffer->scope == Scope::Global;
    int64_t reach = 0;
    for (const Expr& var : loop.vars) reach += uses(access.element, var) ? 1 << 16 : 0;
    for (int axis = 0; axis < std::ssize(loop.vars); ++axis) {
      // An iteration may take a whole vector by itself. That counts for less than any element.
      const int64_t step = last.coefficient(loop.vars[axis]);
      const int64_t weight = reach + (step == 1 ? bits * (is_global ? 16 : 1) : 0);
      if ((step != 1 && step != vector) || weight <= best) continue;
      best = weight;
      grain = {axis, vector / step, is_global};
    }
  }
  return grain;
}

}  // namespace tilewright
