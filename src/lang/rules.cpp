#include "lang/rules.h"

#include "expr/facts.h"
#include "expr/text.h"
#include "lang/builder.h"
#include "lang/limits.h"
#include "layout/layout.h"
#include "support/check.h"

namespace tilewright {

Expr as_index(std::string_view what, const Expr& value, const Loc& loc) {
  const Type type = value.type();
  check_size(value, loc);
  if (type.is_float() || type.lanes != 1) {
    throw CompileError(
        loc, format("{} must be an integer, but `{}` is {}", what, value.str(), type.name()));
  }
  if (is_index(type)) return narrowest(value);
  return narrowest(cast(type.bits < 32 ? i32 : i64, value));
}

Expr narrowest(const Expr& value) {
  const auto known = value.as_int();
  return known && value.type() != i32 ? Expr(*known) : value;
}

std::vector<Expr> tile_shape(const std::vector<Expr>& shape, const Loc& loc) {
  std::vector<Expr> extents;
  int64_t elements = 1;
  for (const Expr& extent : shape) {
    const auto value = simplify(extent).as_int();
    if (!value) {
      throw CompileError(
          loc,
          format("the shape {} of a tile is not known while the kernel is built", to_text(shape)));
    }
    if (*value < 1 || *value > kLargestTile / elements) {
      throw CompileError(loc, format("a tile has 1 to {} elements, so it cannot have the shape {}",
                                     kLargestTile, to_text(shape)));
    }
    elements *= *value;
    extents.emplace_back(*value);
  }
  return extents;
}

Expr size_in_bits(const BufferNode& buffer) {
  Expr bits = make_int(i64, buffer.type.total_bits());
  for (const Expr& extent : buffer.shape) bits = bits * extent;
  return bits;
}

size_t checked_dimension(int dimension, const Loc& loc) {
  if (dimension < 0 || dimension > 2) {
    throw CompileError(loc, format("a launch has the dimensions 0, 1 and 2, not {}", dimension));
  }
  return dimension;
}

void check_rank(const Buffer& buffer, size_t indices, const Loc& loc) {
  if (indices == buffer->shape.size()) return;
  throw CompileError(loc, format("`{}` has the shape {}, so it takes {} indices, not {}",
                                 buffer->name, to_text(buffer->shape), buffer->rank(), indices))
      .note(buffer->loc, format("`{}` is declared here", buffer->name));
}

void check_atomic(Intrinsic kind, const Buffer& buffer, const Loc& loc) {
  if (!buffer->in_memory()) {
    throw CompileError(loc,
                       format("an atomic needs global or shared memory, but `{}` is a {} buffer",
                              buffer->name, scope_name(buffer->scope)));
  }
  if (buffer->type.bits < 16 || buffer->type.lanes != 1) {
    throw CompileError(loc, format("there are no atomics on {}, the type of `{}`",
                                   buffer->type.name(), buffer->name));
  }
  if (buffer->type.bits < 32 && (kind == Intrinsic::AtomicOr || kind == Intrinsic::AtomicSwap)) {
    throw CompileError(loc, format("this atomic needs 32 or 64 bits, but `{}` is {}", buffer->name,
                                   buffer->type.name()));
  }
}

void check_named_barrier(const Expr& id, const Expr& threads, const Loc& loc) {
  const int64_t number = id.as_int().value_or(0);
  const int64_t count = threads.as_int().value_or(32);
  if (number < 0 || number > 15 || count <= 0 || count % 32 != 0) {
    throw CompileError(loc, format("a named barrier needs a number from 0 to 15 and whole warps, "
                                   "not the number {} and {} threads",
                                   id.str(), threads.str()));
  }
}

void check_thread_map(const ThreadMap& threads, const std::vector<Expr>& extents, const Loc& loc) {
  if (!threads.layout) return;
  const std::vector<Expr> shape = to_exprs(threads.layout->shape);
  if (product(extents).as_int() == product(shape).as_int()) return;
  throw CompileError(loc, format("the layout has {} elements, so it does not fit the extents {}",
                                 product(shape).str(), to_text(extents)));
}

std::shared_ptr<const ThreadMap> map_threads(const std::vector<Expr>& shape, int64_t replicas,
                                             const std::vector<Expr>& index, const Expr& replica,
                                             const Expr& thread, const Expr& slot, const Loc& loc) {
  if (replicas < 1 || replicas > 1024)
    throw CompileError(loc, format("a layout has 1 to 1024 replicas, not {}", replicas));
  std::vector<int64_t> extents;
  for (const Expr& extent : tile_shape(shape, loc)) extents.push_back(constant(extent));
  TILE_CHECK(index.size() == extents.size());
  return std::make_shared<ThreadMap>(
      fit_layout(extents, replicas, index, replica, as_index("a thread", thread, loc),
                 slot.defined() ? as_index("a slot", slot, loc) : slot));
}

Expr dynamic_size(std::string name, Type type) {
  if (!type.is_integer()) {
    throw CompileError(Loc::unknown(), format("the size `{}` cannot be {}", name, type.name()));
  }
  return make_var(std::move(name), type);
}

Buffer make_tensor(std::string name, Type type, std::vector<Expr> shape, std::vector<Expr> strides,
                   const Loc& loc) {
  if (!strides.empty() && strides.size() != shape.size()) {
    throw CompileError(
        loc, format("`{}` has {} dimensions but {} strides", name, shape.size(), strides.size()));
  }
  if (shape.empty()) shape = {1};
  for (Expr& extent : shape) {
    extent = narrowest(simplify(as_index("a shape", extent, loc)));
    if (extent.as_int().value_or(0) < 0) {
      throw CompileError(loc, format("`{}` cannot have the extent {}", name, extent.str()));
    }
  }
  for (Expr& stride : strides) stride = narrowest(simplify(as_index("a stride", stride, loc)));
  BufferNode tensor = *make_buffer(std::move(name), type, Scope::Global, std::move(shape), loc);
  if (!strides.empty()) tensor.strides = std::move(strides);
  return std::make_shared<BufferNode>(std::move(tensor));
}

Buffer view(const Buffer& buffer, Type type, std::vector<Expr> shape, const Loc& loc) {
  if (!buffer->contiguous()) {
    throw CompileError(loc,
                       format("`{}` has strides of its own, so it cannot be viewed", buffer->name));
  }
  if (shape.empty()) shape = {1};
  for (Expr& extent : shape) extent = narrowest(simplify(as_index("a shape", extent, loc)));
  if (buffer->scope != Scope::Global) shape = tile_shape(shape, loc);
  Buffer result = make_view(buffer, buffer->name, type, std::move(shape), loc);
  if (simplify(size_in_bits(*result) - size_in_bits(*buffer)).as_int().value_or(0) != 0) {
    throw CompileError(
        loc,
        format("`{}` is {} of shape {}, which is not the size of {} of shape {}", buffer->name,
               buffer->type.name(), to_text(buffer->shape), type.name(), to_text(result->shape)));
  }
  return result;
}

// Nothing but messages and printed text reads a name, so giving one late changes no meaning.

void suggest_name(const Buffer& buffer, std::string_view name) {
  if (buffer->name.empty()) std::const_pointer_cast<BufferNode>(buffer)->name = name;
}

void suggest_name(const Expr& var, std::string_view name) {
  if (var->op == Op::Var && var->name.empty()) var->name = name;
}

}  // namespace tilewright
