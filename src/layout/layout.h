// Which thread holds which element of a tile, and in which register.
#pragma once

#include "expr/node.h"

namespace tilewright {

/// One digit of a thread's or a register's number. Each step of it moves `stride` along `axis`.
struct Digit {
  static constexpr int kReplica = -1;  ///< The axis of threads that hold the same elements.

  int64_t extent;
  int axis = kReplica;
  int64_t stride = 0;

  friend bool operator==(const Digit&, const Digit&) = default;
};

/// Thread and register numbers are read in mixed radix, least significant digit first, so no size
/// need be a power of two. A 4 x 24 tile on 12 threads, in vectors of 8:
///
///     threads   {3, axis 1, stride 8} {4, axis 0, stride 1}
///     registers {8, axis 1, stride 1}
///
/// The digits of an axis together count through it once, and may run past its end: such slots are
/// padding. Threads beyond `thread_count()` hold nothing. `shape` is any reshaping of the tile,
/// so a layout with one axis deals out the flat index.
struct Layout {
  std::vector<int64_t> shape;
  std::vector<Digit> threads;
  std::vector<Digit> registers;

  int64_t thread_count() const;
  int64_t slots() const;
  int64_t replicas() const;
  bool is_padded() const;
  /// How many of a thread's first registers are neighbours along an axis, as a power of two.
  int64_t vector_length() const;

  /// Of the element in a thread's register, in `shape`.
  std::vector<Expr> coordinates(const Expr& thread, const Expr& slot) const;
  /// Whether `coordinates` are not padding.
  Expr is_real(std::span<const Expr> coordinates) const;
  Expr is_first_replica(const Expr& thread) const;
  Expr holds(const Expr& thread, std::span<const Expr> coordinates) const;
  Expr slot_of(std::span<const Expr> coordinates) const;
  /// The thread that holds one of the copies of an element.
  Expr thread_of(std::span<const Expr> coordinates, const Expr& replica) const;

  /// Between `shape` and another shape of the same elements.
  std::vector<Expr> from_index(std::span<const Expr> index, std::span<const Expr> its_shape) const;
  std::vector<Expr> to_index(std::span<const Expr> coordinates,
                             std::span<const Expr> its_shape) const;

  /// Without digits of extent 1, and with neighbours that continue each other joined.
  Layout tidied() const;
  /// The same elements in each thread, with the neighbours along `axis` in its first registers.
  Layout with_runs_along(int axis) const;
  /// What remains when `axis` is reduced: its threads become replicas.
  Layout without(int axis) const;

  friend bool operator==(const Layout&, const Layout&) = default;
};

/// Which thread a program gives each element of a fragment, or each iteration of a loop.
struct ThreadMap {
  std::optional<Layout> layout;  ///< Nothing if no digits describe it.
  int64_t first_thread = 0;      ///< The one that is thread 0 of the layout.
};

/// `thread` and `slot` are functions of `index` and `replica`, which are variables. Without a slot,
/// registers go in row-major order.
ThreadMap fit_layout(const std::vector<int64_t>& shape, int64_t replicas,
                     const std::vector<Expr>& index, const Expr& replica, const Expr& thread,
                     const Expr& slot);

/// Every thread holds every element.
Layout replicated_layout(const std::vector<int64_t>& shape, int64_t threads);

/// Suits coalesced accesses of up to `vector` elements along `axis`, with little padding. With
/// `keep_axes`, the result has exactly this shape, and few threads lie along the `reduced` axes.
Layout deal_layout(const std::vector<int64_t>& shape, int64_t threads, int64_t vector, int axis,
                   bool keep_axes, std::span<const int> reduced = {});

/// Proposes a layout for a tile of `shape`, in which the holder of element `i` of `from` holds
/// element `image(i)`; both are flat indices. It looks at few points, so check what it gives.
std::optional<Layout> transfer_layout(const Layout& from, const std::vector<int64_t>& shape,
                                      FunctionRef<std::optional<int64_t>(int64_t)> image);

}  // namespace tilewright
