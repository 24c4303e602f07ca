#include "ops/rows.h"

#include <algorithm>
#include <bit>

#include "support/integers.h"
#include "target/gpu.h"
#include "tilewright/expert.h"

namespace tilewright::ops {
namespace {

constexpr int kFewestThreads = 128;
constexpr int kMostThreads = 512;
/// Two 16-byte loads in flight for each thread are enough to keep memory busy.
constexpr int kUsualElements = 16;

}  // namespace

Rows Rows::fitting(int64_t length, int most) {
  const auto fewest = static_cast<int>(
      std::clamp<int64_t>(round_up(pieces(length, most), kWarpSize), kFewestThreads, kMostThreads));
  // A few more may divide a long row into whole vectors, which then need no masks.
  for (int threads = fewest; threads <= std::min(2 * fewest, kMostThreads); threads += kWarpSize) {
    if (length % (int64_t{8} * threads) == 0) return {length, threads, most};
  }
  return {length, static_cast<int>(std::bit_ceil<unsigned>(fewest)), most};
}

Rows::Rows(int64_t length, int threads, int most)
    : length_(length),
      threads_(threads),
      width_(length <= int64_t{threads} * most ? static_cast<int>(length)
                                               : threads * kUsualElements),
      height_(std::max<int>(
          1, threads * kUsualElements / static_cast<int>(std::bit_ceil<unsigned>(width_)))) {}

Rows::Value Rows::hold(const std::string& name, const Value& value, Allocate allocate) const {
  if (!is_held()) return [value](const Expr& i, const Expr& j) { return cast(f32, value(i, j)); };
  const Tile held = allocate(name, value(0, 0).type(), {height_, width_}, {});
  // A thread whose elements are all of one row has less to do for each row.
  if (allocate == fragment && height_ > 1 && width_ >= kUsualElements &&
      width_ * height_ == threads_ * kUsualElements) {
    place_elements(held, [&](const std::vector<Expr>& at, const Expr& /*replica*/) {
      return (at[0] * width_ + at[1]) / kUsualElements;
    });
  }
  for (auto [i, j] : parallel(height_, width_)) held(i, j) = value(i, j);
  return [held](const Expr& i, const Expr& j) { return cast(f32, held(i, j)); };
}

Rows::Value Rows::in_registers(const std::string& name, const Value& value) const {
  return hold(name, value, fragment);
}

Rows::Value Rows::in_shared(const std::string& name, const Value& value) const {
  return hold(name, value, shared);
}

Tile Rows::reduce(const std::string& name, Type type, const Value& term, Reduce by) const {
  Tile result = fragment(name, type, {height_});
  const Tile terms = fragment(name + "_terms", type, {height_, width_});
  if (!is_held()) clear(result);
  for (const Expr& pass : serial(pieces(length_, width_))) {
    for (auto [i, j] : parallel(height_, width_)) {
      const Expr column = pass * width_ + j;
      terms(i, j) = select(column < length_, term(i, column), 0);
    }
    by(terms, result, {.clear = is_held()}, {});
  }
  return result;
}

Tile Rows::mean(const std::string& name, const Value& term) const {
  Tile result = reduce(name, f32, term, reduce_sum);
  for (const Expr& i : parallel(height_)) result(i) *= 1 / static_cast<double>(length_);
  return result;
}

Tile Rows::max(const std::string& name, const Value& term) const {
  return reduce(name, i32, term, reduce_max);
}

void Rows::for_each(const Action& action) const {
  for (const Expr& pass : serial(pieces(length_, width_))) {
    for (auto [i, j] : parallel(height_, width_)) {
      const Expr column = pass * width_ + j;
      for (Taken _ : when(column < length_)) action(i, column);
    }
  }
}

PartialSums::PartialSums(const Rows& rows, Tensor all, Expr top, Expr left)
    : rows_(rows),
      all_(std::move(all)),
      top_(std::move(top)),
      left_(std::move(left)),
      own_(rows.is_held() ? fragment("sums", f32, {rows.height(), rows.length()}) : all_) {
  rows.for_each([&](const Expr& i, const Expr& j) { (*this)(i, j) = 0.0; });
}

Element PartialSums::operator()(const Expr& i, const Expr& j) const {
  return rows_.is_held() ? own_(i, j) : own_(top_ + i, left_ + j);
}

void PartialSums::write() const {
  if (rows_.is_held()) copy(own_, all_.at(top_, left_));
}

}  // namespace tilewright::ops
