// Carrying a layout through a map between two tiles, by moving one digit at a time and watching
// where the image goes.
#include <algorithm>

#include "layout/layout.h"
#include "support/integers.h"

namespace tilewright {
namespace {

using Image = FunctionRef<std::optional<int64_t>(int64_t)>;

class Transfer {
 public:
  Transfer(const Layout& from, const std::vector<int64_t>& shape, Image image)
      : from_(from), image_(image), to_{shape, {}, {}} {}

  std::optional<Layout> run() {
    // A part of a tile need not start at its first element.
    for (int64_t slot = 0; slot < from_.slots() && !origin_image_; ++slot) {
      origin_.assign(from_.shape.size(), 0);
      int64_t rest = slot;
      for (const Digit& digit : from_.registers) {
        origin_[digit.axis] += rest % digit.extent * digit.stride;
        rest /= digit.extent;
      }
      origin_image_ = image_at(origin_);
    }
    if (!origin_image_) return std::nullopt;
    for (const Digit& digit : from_.threads) {
      if (!carry(digit, true)) return std::nullopt;
    }
    for (const Digit& digit : from_.registers) {
      if (!carry(digit, false)) return std::nullopt;
    }
    for (int axis = 0; axis < std::ssize(to_.shape); ++axis) {
      if (!complete(axis)) return std::nullopt;
    }
    return to_.tidied();
  }

 private:
  std::optional<std::vector<int64_t>> image_at(const std::vector<int64_t>& point) const {
    int64_t flat = 0;
    for (size_t axis = 0; axis < point.size(); ++axis) {
      if (point[axis] >= from_.shape[axis]) return std::nullopt;
      flat = flat * from_.shape[axis] + point[axis];
    }
    std::optional<int64_t> position = image_(flat);
    if (!position || *position < 0) return std::nullopt;
    std::vector<int64_t> index(to_.shape.size());
    for (size_t axis = index.size(); axis-- > 0;) {
      index[axis] = *position % to_.shape[axis];
      *position /= to_.shape[axis];
    }
    return *position == 0 ? std::optional(index) : std::nullopt;
  }

  /// Where `steps` of `digit` move the image, as a digit of extent 1; of extent 0 if that is not
  /// forward along one axis.
  std::optional<Digit> movement(const Digit& digit, int64_t steps) const {
    std::vector<int64_t> point = origin_;
    point[digit.axis] += steps * digit.stride;
    const auto index = image_at(point);
    if (!index) return std::nullopt;
    Digit moved{1};
    for (int axis = 0; axis < std::ssize(*index); ++axis) {
      const int64_t distance = (*index)[axis] - (*origin_image_)[axis];
      if (distance == 0) continue;
      if (distance < 0 || moved.axis != Digit::kReplica) return Digit{0};
      moved = {1, axis, distance};
    }
    return moved;
  }

  /// Cuts `digit` into runs over each of which the image moves evenly.
  bool carry(Digit digit, bool of_thread) {
    std::vector<Digit>& digits = of_thread ? to_.threads : to_.registers;
    if (digit.axis == Digit::kReplica) {
      digits.push_back(digit);
      return true;
    }
    while (digit.extent > 1) {
      std::optional<Digit> moved = movement(digit, 1);
      int64_t run = 2;
      if (!moved) {
        // Registers that have no image are left out, but threads cannot be.
        if (of_thread) return false;
        while (run < digit.extent && !movement(digit, run)) ++run;
      } else {
        if (moved->extent == 0) return false;
        for (; run < digit.extent; ++run) {
          const std::optional<Digit> further = movement(digit, run);
          if (further ? *further != Digit{1, moved->axis, moved->stride * run} : !of_thread) break;
        }
        moved->extent = run;
        if (of_thread || moved->axis != Digit::kReplica) digits.push_back(*moved);
      }
      if (of_thread && digit.extent % run != 0) return false;
      digit = {pieces(digit.extent, run), digit.axis, digit.stride * run};
    }
    return true;
  }

  /// Gives registers the parts of an axis that no digit reaches.
  bool complete(int axis) {
    std::vector<Digit> along;
    for (const auto* digits : {&to_.threads, &to_.registers}) {
      for (const Digit& digit : *digits) {
        if (digit.axis == axis) along.push_back(digit);
      }
    }
    std::ranges::sort(along, {}, &Digit::stride);
    int64_t covered = 1;
    for (const Digit& digit : along) {
      if (digit.stride % covered != 0) return false;
      const Digit gap{digit.stride / covered, axis, covered};
      to_.registers.insert(covered == 1 ? to_.registers.begin() : to_.registers.end(), gap);
      covered = digit.stride * digit.extent;
    }
    to_.registers.push_back({pieces(to_.shape[axis], covered), axis, covered});
    return true;
  }

  const Layout& from_;
  Image image_;
  Layout to_;
  std::vector<int64_t> origin_;
  std::optional<std::vector<int64_t>> origin_image_;
};

}  // namespace

std::optional<Layout> transfer_layout(const Layout& from, const std::vector<int64_t>& shape,
                                      Image image) {
  if (auto by_axes = Transfer(from, shape, image).run()) return by_axes;
  if (shape.size() == 1) return std::nullopt;
  return Transfer(from, {constant(product(to_exprs(shape)))}, image).run();
}

}  // namespace tilewright
