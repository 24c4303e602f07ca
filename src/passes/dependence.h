// Which values of a kernel depend on some sources, through data or through control.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "ir/walk.h"

namespace tilewright {

/// The thread's index, the variables of a parallel loop and the results of calls always count as
/// sources. With no others, what is left is what all the threads of a role agree on.
class Dependence {
 public:
  /// Loads from buffers that `is_source` picks are sources too.
  Dependence(const Block& body, const Expr& thread, FunctionRef<bool(const Buffer&)> is_source);
  Dependence(const Block& body, const Expr& thread)
      : Dependence(body, thread, [](const Buffer&) { return false; }) {}

  bool of(const Expr& e) const;
  bool of(const Buffer& buffer) const { return dependent_.contains(storage(buffer).get()); }
  /// Whether the way that a branch or a loop goes depends on the sources.
  bool steers(const Stmt& stmt) const;
  void add(const Expr& var) { dependent_.insert(var.get()); }

 private:
  void scan(const Block& block, int depth, bool in_parallel);
  bool jumps_dependently(const Block& block, bool dependent) const;

  std::unordered_set<const void*> dependent_;
  /// How many dependent branches and loops stand around each allocation.
  std::unordered_map<const BufferNode*, int> depths_;
};

/// What differs between the threads of a role. Unlike the plain analysis, it lets a role keep one
/// value in a variable that was allocated outside it, if no other thread reads that.
Dependence thread_dependence(const Block& body, const Place& top);

}  // namespace tilewright
