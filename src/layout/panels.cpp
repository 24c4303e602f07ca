#include "layout/panels.h"

namespace tilewright {
namespace {

int64_t row_bits(const BufferNode& view) {
  return constant(view.shape.back()) * view.type.total_bits();
}

}  // namespace

Panels panels_for(const BufferNode& view, int most_bytes) {
  if (view.rank() < 2) return {};
  const int64_t rows = constant(view.shape[view.rank() - 2]);
  for (int width = most_bytes; width >= 32 && rows % 8 == 0; width /= 2) {
    if (row_bits(view) % (int64_t{8} * width) == 0) return {width, rows, row_bits(view) / 8};
  }
  return {};
}

bool is_panelled_matrix(const Buffer& view) {
  const Panels& panels = storage(view)->panels;
  return panels.width_bytes != 0 && view->rank() >= 2 && row_bits(*view) == 8 * panels.row_bytes &&
         is_const(view->shape[view->rank() - 2], panels.rows);
}

Expr shared_offset(const Buffer& view, std::span<const Expr> index, bool swizzled) {
  std::vector<Expr> at;
  for (const Expr& e : index) at.push_back(cast(i32, e));
  const Panels& panels = storage(view)->panels;
  if (panels.width_bytes == 0) return flatten(at, view->shape);

  const auto elements = [&](int64_t bytes) { return 8 * bytes / view->type.total_bits(); };
  const int64_t columns = elements(panels.row_bytes);
  const int64_t width = elements(panels.width_bytes);
  const int64_t piece = elements(16);
  Expr matrix;
  Expr row;
  Expr column;
  if (is_panelled_matrix(view)) {
    matrix = flatten(std::span(at).first(at.size() - 2), view->shape);
    row = at[at.size() - 2];
    column = at.back();
  } else {
    const Expr flat = flatten(at, view->shape);
    matrix = flat / (columns * panels.rows);
    row = flat / columns % panels.rows;
    column = flat % columns;
  }
  Expr within = column % width;
  if (swizzled) {
    // PTX, "Swizzling Modes": bits 7 and up of the address flip bits 4 and up.
    const Expr turn = row / (128 / panels.width_bytes) % (panels.width_bytes / 16);
    within = (within / piece ^ turn) * piece + column % piece;
  }
  return (matrix * columns + column / width * width) * panels.rows + row * width + within;
}

Expr unswizzled(const Expr& address) {
  std::vector<Expr> args = address->args;
  args.push_back(shared_offset(address->buffer, indices(address), false));
  return make_address(address->buffer, std::move(args));
}

}  // namespace tilewright
