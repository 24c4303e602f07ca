// Which loads of a kernel can run ahead of the statements around them.
#pragma once

#include "passes/context.h"
#include "passes/dependence.h"

namespace tilewright {

/// What could not be computed ahead of time by one who has only the kernel's arguments.
Dependence unforeseeable(const Block& body, const Context& context);

/// What the threads that run `loop` could not compute some trips ahead.
Dependence unforeseeable(const For& loop, const Context& context);

/// A stretch of one block that starts by filling a shared buffer from global memory, and ends with
/// the last use of those contents.
struct Episode {
  const Block* block;
  std::vector<size_t> loads;  ///< Positions in `block`, like the two below.
  size_t first_use;
  size_t last_use;
  const For* pipeline;  ///< The innermost pipelined loop around it, if any.
  Place place;          ///< At the last of the loads.
};

/// A shared buffer that is only ever touched in episodes, so that each could have its own copy.
struct Stream {
  Buffer buffer;
  std::vector<Episode> episodes;

  int stages() const;
  bool is_pipelined() const;
};

/// Who is to start the loads: a producer, or the threads that run each pipelined loop.
enum class Loader : uint8_t { Producer, Self };

/// The results point into `body`.
std::vector<Stream> find_streams(const Block& body, Loader loader, const Context& context);

/// Gives a storage and its views a first dimension of `count` copies.
class Versions {
 public:
  Versions(const Buffer& buffer, int count, Ordering ordering);
  /// `stmt`, working on copy `slot`.
  Stmt apply(const Stmt& stmt, const Expr& slot);

 private:
  Buffer versioned(const Buffer& buffer);

  Buffer original_;
  std::map<Buffer, Buffer> versioned_;
};

}  // namespace tilewright
