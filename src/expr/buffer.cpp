#include "expr/buffer.h"

#include <algorithm>

#include "expr/node.h"
#include "support/check.h"

namespace tilewright {

bool BufferNode::contiguous() const {
  return std::ranges::equal(strides, row_major_strides(shape), same);
}

std::vector<int64_t> BufferNode::extents() const {
  std::vector<int64_t> values;
  values.reserve(shape.size());
  for (const Expr& extent : shape) values.push_back(constant(extent));
  return values;
}

int64_t BufferNode::elements() const {
  int64_t count = 1;
  for (const Expr& extent : shape) count *= constant(extent);
  return count;
}

Buffer make_buffer(std::string name, Type type, Scope scope, std::vector<Expr> shape,
                   const Loc& loc) {
  if (type.total_bits() > 64)
    throw CompileError(loc,
                       format("a buffer's elements have at most 64 bits, unlike {}", type.name()));
  std::vector<Expr> strides = row_major_strides(shape);
  return std::make_shared<BufferNode>(
      BufferNode{std::move(name), type, scope, std::move(shape), std::move(strides), loc});
}

Buffer make_scratch(std::string name, Type type, Scope scope, const std::vector<int64_t>& shape,
                    const Loc& loc) {
  BufferNode node = *make_buffer(std::move(name), type, scope, to_exprs(shape), loc);
  node.ordering = Ordering::Always;
  return std::make_shared<BufferNode>(std::move(node));
}

Buffer make_view(const Buffer& of, std::string name, Type type, std::vector<Expr> shape,
                 const Loc& loc) {
  BufferNode node = *make_buffer(std::move(name), type, of->scope, std::move(shape), loc);
  node.base = storage(of);
  return std::make_shared<BufferNode>(std::move(node));
}

std::vector<Expr> row_major_strides(const std::vector<Expr>& shape) {
  std::vector<Expr> strides(shape.size(), 1);
  for (size_t i = shape.size(); i-- > 1;) {
    // A product of sizes may not fit 32 bits, though each does.
    const Expr wide = cast(i64, strides[i]) * cast(i64, shape[i]);
    strides[i - 1] = wide.as_int()             ? Expr(*wide.as_int())
                     : is_const(strides[i], 1) ? shape[i]
                                               : wide;
  }
  return strides;
}

std::string_view scope_name(Scope scope) {
  switch (scope) {
    case Scope::Global: return "global";
    case Scope::Shared: return "shared";
    case Scope::Fragment: return "fragment";
    case Scope::Local: break;
  }
  return "local";
}

std::string_view memory_name(NpuMemory memory) {
  constexpr std::array kNames{"", "any memory", "UB", "L1", "L0A", "L0B", "L0C"};
  return kNames[static_cast<size_t>(memory)];
}

}  // namespace tilewright
