// The layout of a tile that nothing else constrains.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "layout/layout.h"
#include "support/integers.h"

namespace tilewright {
namespace {

/// Tries every way to share the threads among the axes.
class Dealer {
 public:
  Dealer(int64_t widest, std::span<const int> reduced) : widest_(widest), reduced_(reduced) {}

  void consider(const std::vector<int64_t>& shape, int axis, int64_t threads, double handicap) {
    order_ = {axis};
    for (int other = static_cast<int>(shape.size()); other-- > 0;) {
      if (other != axis && shape[other] > 1) order_.push_back(other);
    }
    handicap_ = handicap;
    for (int64_t vector = widest_; vector >= 1; vector /= 2) {
      if (shape[axis] % vector == 0) extend({shape, {}, {{vector, axis, 1}}}, 0, threads);
    }
  }

  Layout best() const { return best_.tidied(); }

 private:
  void extend(const Layout& layout, size_t position, int64_t threads) {
    if (position == order_.size()) {
      Layout whole = layout;
      whole.threads.push_back({threads});
      if (const double price = cost(whole); price < best_cost_) {
        best_cost_ = price;
        best_ = std::move(whole);
      }
      return;
    }
    const int axis = order_[position];
    const int64_t unit = position == 0 ? layout.registers[0].extent : 1;
    const int64_t units = layout.shape[axis] / unit;
    // Beyond the first axes, the only count worth trying is the most that fit without padding.
    const bool searches = position < 3 || position + 1 == order_.size();
    int64_t enough = 0;
    for (int64_t count = 1; count <= threads && enough < units; ++count) {
      if (threads % count != 0 || (!searches && count != std::gcd(threads, units))) continue;
      enough = count;
      Layout more = layout;
      more.threads.push_back({count, axis, unit});
      more.registers.push_back({pieces(units, count), axis, unit * count});
      extend(more, position + 1, threads / count);
    }
  }

  /// About the time of one pass over the tile by one thread.
  double cost(const Layout& layout) const {
    const int64_t vector = layout.registers[0].extent;
    const int64_t lanes = layout.threads[0].extent;
    const auto slots = static_cast<double>(layout.slots());
    // Neighbouring lanes should fill a cache line, which is eight of the widest vectors.
    const int64_t line = std::min(8 * widest_, layout.shape[order_[0]]);
    const double scatter =
        std::max(1.0, static_cast<double>(line) / static_cast<double>(lanes * vector));
    // A row in one warp is reduced by shuffles alone.
    const double spread = std::abs(std::log2(static_cast<double>(lanes) / 32));
    const double ties = 1 + (lanes > 32 ? 2e-3 : 1e-3) * spread + (layout.is_padded() ? 0.05 : 0);
    double time = slots + 4 * scatter * slots / static_cast<double>(vector);
    for (const int axis : reduced_) time += exchange_cost(layout, axis);
    return time * ties * handicap_;
  }

  /// Each result that a thread holds takes a shuffle for each doubling of the lanes that share it,
  /// and a load for each warp.
  static double exchange_cost(const Layout& layout, int axis) {
    double steps = 0;
    int64_t weight = 1;
    for (const Digit& digit : layout.threads) {
      const int64_t lanes = std::gcd(digit.extent, 32 % weight == 0 ? 32 / weight : 1);
      const int64_t parts = digit.extent / lanes;
      if (digit.axis == axis)
        steps += std::log2(static_cast<double>(lanes)) / 2 + static_cast<double>(parts - 1);
      weight *= digit.extent;
    }
    for (const Digit& digit : layout.registers)
      steps *= digit.axis == axis ? 1 : static_cast<double>(digit.extent);
    return steps;
  }

  int64_t widest_;
  std::span<const int> reduced_;
  std::vector<int> order_;  ///< The axes, from the one along which threads are neighbours.
  double handicap_ = 1;
  Layout best_;
  double best_cost_ = HUGE_VAL;
};

}  // namespace

Layout deal_layout(const std::vector<int64_t>& shape, int64_t threads, int64_t vector, int axis,
                   bool keep_axes, std::span<const int> reduced) {
  Dealer dealer(std::gcd(vector, shape[axis]), reduced);
  dealer.consider(shape, axis, threads, 1);
  if (!keep_axes && shape.size() > 1 && axis + 1 == std::ssize(shape)) {
    // The flat index wastes less, but costs divisions and suits no broadcast.
    dealer.consider({constant(product(to_exprs(shape)))}, 0, threads, 1.3);
  }
  return dealer.best();
}

}  // namespace tilewright
