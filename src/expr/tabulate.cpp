#include "expr/tabulate.h"

#include <bit>

#include "support/integers.h"

namespace tilewright {
namespace {

constexpr int64_t kMostPoints = int64_t{1} << 20;

std::optional<Table> column(const Expr& var, const std::vector<Axis>& grid, size_t size) {
  size_t run = size;
  for (const Axis& axis : grid) {
    run /= axis.count;
    if (axis.var.get() != var.get()) continue;
    Table values;
    values.reserve(size);
    while (values.size() < size) {
      for (int64_t i = 0; i < axis.count; ++i) values.insert(values.end(), run, axis.first + i);
    }
    return values;
  }
  return std::nullopt;
}

/// The common operations by a constant, which need neither a second table nor a division.
bool apply_constant(const Expr& e, Table& values) {
  const int64_t k = e->args.back().as_int().value_or(0);
  if (e->args.size() != 2 || !e.type().is_signed_integer() || !is_power_of_two(k)) return false;
  const int shift = std::countr_zero(static_cast<uint64_t>(k));
  if (e->op == Op::FloorDiv) {
    for (int64_t& value : values) value >>= shift;
  } else if (e->op == Op::FloorMod) {
    for (int64_t& value : values) value &= k - 1;
  }
  return e->op == Op::FloorDiv || e->op == Op::FloorMod;
}

std::optional<Table> evaluate(const Expr& e, const std::vector<Axis>& grid, size_t size) {
  if (e.type().is_float() || is_access(e)) return std::nullopt;
  if (e->op == Op::Const) return Table(size, e->integer);
  if (e->op == Op::Var) return column(e, grid, size);
  std::vector<Table> args;
  for (const Expr& arg : e->args) {
    std::optional<Table> values = evaluate(arg, grid, size);
    if (!values) return std::nullopt;
    if (args.empty() && apply_constant(e, *values)) return values;
    args.push_back(std::move(*values));
  }
  Table& result = args.front();
  const Type operand = e->args[0].type();
  for (size_t i = 0; i < size; ++i) {
    if (e->op == Op::Select) {
      result[i] = args[result[i] != 0 ? 1 : 2][i];
    } else if (e->op == Op::Cast || e->op == Op::Reinterpret) {
      result[i] = wrap(e->type, result[i]);
    } else if (const auto value = apply(e->op, operand, result[i], args.back()[i])) {
      result[i] = *value;
    } else {
      return std::nullopt;
    }
  }
  // cppcheck-suppress returnStdMoveLocal ; it is a reference.
  return std::move(result);
}

}  // namespace

std::optional<Table> tabulate(const Expr& e, const std::vector<Axis>& grid) {
  int64_t size = 1;
  for (const Axis& axis : grid) {
    if (axis.count <= 0) return Table();
    if (axis.count > kMostPoints / size) return std::nullopt;
    size *= axis.count;
  }
  return evaluate(e, grid, size);
}

}  // namespace tilewright
