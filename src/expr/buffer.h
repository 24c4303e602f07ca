// Buffers: the arrays that expressions load from.
#pragma once

#include <vector>

#include "tilewright/error.h"
#include "tilewright/expr.h"

namespace tilewright {

enum class Scope : uint8_t {
  Global,    ///< One for a call.
  Shared,    ///< One for a block.
  Fragment,  ///< One for a block, spread over its threads' registers. Lowering makes it `Local`.
  Local,     ///< One for a thread.
};

/// What orders different threads' accesses to a buffer.
enum class Ordering : uint8_t {
  Implicit,  ///< Barriers that the compiler inserts, unless the program has turned them off.
  Always,    ///< The same, whatever the program says: the compiler made this buffer.
  Protocol,  ///< The code that uses it, as a ring does. It shares its bytes with nothing.
};

/// Where an Ascend chip would keep a buffer of the program's.
enum class NpuMemory : uint8_t { None, Any, Unified, L1, L0A, L0B, L0C };

/// The layout that TMA and wgmma know. Each matrix of `rows` rows is cut into panels `width_bytes`
/// wide, which are stored one after another, and the 16-byte pieces of each panel's rows are
/// permuted so that a column covers all banks. Width 0 is plain row-major order.
struct Panels {
  int width_bytes = 0;
  int64_t rows = 0;
  int64_t row_bytes = 0;
};

struct BufferNode;
/// Buffers are known by identity, never by name.
using Buffer = std::shared_ptr<const BufferNode>;

struct BufferNode {
  std::string name;
  Type type;
  Scope scope;
  std::vector<Expr> shape;    ///< Constants, except in global memory. Never empty.
  std::vector<Expr> strides;  ///< In elements. Row-major, except for a strided parameter.
  Loc loc = Loc::unknown();
  Buffer base;  ///< Of a view: the buffer whose row-major bits it aliases.
  Ordering ordering = Ordering::Implicit;
  Panels panels;
  int versions = 1;  ///< The extent of the first dimension, if a pipeline added that.
  /// A tensor that a pointer leads to. Its first index is that address, counted in its elements, so
  /// it starts at address 0 and is no argument of the kernel.
  bool is_addressed = false;
  NpuMemory npu_memory = NpuMemory::None;

  int rank() const { return static_cast<int>(shape.size()); }
  /// Shared or global: other threads can see it.
  bool in_memory() const { return scope == Scope::Global || scope == Scope::Shared; }
  bool contiguous() const;
  /// These three need a constant shape.
  std::vector<int64_t> extents() const;
  int64_t elements() const;
  int64_t bytes() const { return (elements() * type.total_bits() + 7) / 8; }
};

Buffer make_buffer(std::string name, Type type, Scope scope, std::vector<Expr> shape,
                   const Loc& loc);
/// A buffer that the compiler makes for its own use.
Buffer make_scratch(std::string name, Type type, Scope scope, const std::vector<int64_t>& shape,
                    const Loc& loc);
Buffer make_view(const Buffer& of, std::string name, Type type, std::vector<Expr> shape,
                 const Loc& loc);

/// The buffer that owns the memory: `buffer` itself, unless it is a view.
inline const Buffer& storage(const Buffer& buffer) { return buffer->base ? buffer->base : buffer; }

std::vector<Expr> row_major_strides(const std::vector<Expr>& shape);
std::string_view scope_name(Scope scope);
std::string_view memory_name(NpuMemory memory);

}  // namespace tilewright
