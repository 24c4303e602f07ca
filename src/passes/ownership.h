// How the iterations of a parallel loop meet the registers of a fragment.
#pragma once

#include "passes/context.h"

namespace tilewright {

/// The iteration that a thread runs in one of its slots.
struct Iteration {
  std::vector<Binding> bindings;  ///< Of the loop's variables.
  Expr is_real;                   ///< False in padding.
};
Iteration iteration_at(const Parallel& loop, const Layout& layout, const Expr& thread,
                       const Expr& slot);

/// Whether whoever runs an iteration holds the element that `access` names in it. `facts` are
/// those at the access.
bool holds_all(const Parallel& loop, const Layout& of_loop, const Expr& access,
               const Layout& of_fragment, const Facts& facts);

/// A layout for the fragment that would suit the loop's, and one for the loop that would suit the
/// fragment's. Both are proposals, for `holds_all` to check.
std::optional<Layout> fragment_layout_for(const Parallel& loop, const Layout& of_loop,
                                          const Expr& access);
std::optional<Layout> loop_layout_for(const Parallel& loop, const Expr& access,
                                      const Layout& of_fragment);

/// The axis along which the loop's accesses to memory are contiguous, and how many elements along
/// it fill 16 bytes.
struct Grain {
  int axis;
  int64_t vector = 0;      ///< 0 if no access says.
  bool is_global = false;  ///< Whether an access to global memory says so.
};
Grain grain_of(const Parallel& loop);

}  // namespace tilewright
