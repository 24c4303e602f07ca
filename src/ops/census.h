// Sorting into buckets with no atomics, so that the order is always the same.
#pragma once

#include <functional>

#include "tilewright/language.h"

namespace tilewright::ops {

/// Numbers items bucket by bucket, and in their own order within each. A block looks for one
/// bucket's items in one segment of them all: the first launch counts, and the second numbers.
struct Census {
  static constexpr int kThreads = 256;
  static constexpr int kChunk = 1024;

  Expr buckets, items;
  std::function<Expr(const Expr& bucket, const Expr& item)> belongs;
  /// For each bucket and item. `before` is the item's number, if it belongs.
  std::function<void(const Expr& bucket, const Expr& item, const Expr& belongs, const Expr& before)>
      visit;
  /// In one thread for each bucket, with the range of its numbers.
  std::function<void(const Expr& bucket, const Expr& first, const Expr& end)> close;

  void launch(KernelBuilder& kernel) const;
};

}  // namespace tilewright::ops
