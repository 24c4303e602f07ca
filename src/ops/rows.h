// What the kernels of row operators are written with.
#pragma once

#include <functional>

#include "tilewright/language.h"

namespace tilewright::ops {

/// The rows, all of one length, that a block works on at once. Code that is written with it is the
/// same for rows that the block can hold, and for longer ones, which it reads again in each pass.
class Rows {
 public:
  /// Of column `j` in the block's row `i`.
  using Value = std::function<Expr(const Expr& i, const Expr& j)>;
  using Action = std::function<void(const Expr& i, const Expr& j)>;

  /// Takes the fewest threads of which none holds more than `most` elements of a tile.
  static Rows fitting(int64_t length, int most);
  Rows(int64_t length, int threads, int most);

  int64_t length() const { return length_; }
  int threads() const { return threads_; }
  int height() const { return height_; }
  bool is_held() const { return width_ == length_; }

  /// The same values, as `f32`, which are computed only once if the rows are held.
  Value in_registers(const std::string& name, const Value& value) const;
  Value in_shared(const std::string& name, const Value& value) const;

  // Each gives a fragment with an element for each row.
  Tile mean(const std::string& name, const Value& term) const;
  /// Of integers that are not negative.
  Tile max(const std::string& name, const Value& term) const;

  void for_each(const Action& action) const;

 private:
  using Allocate = Tile(std::string, Type, std::vector<Expr>, const Loc&);
  using Reduce = void(const Part&, const Part&, ReduceOptions, const Loc&);

  Value hold(const std::string& name, const Value& value, Allocate allocate) const;
  Tile reduce(const std::string& name, Type type, const Value& term, Reduce by) const;

  int64_t length_;
  int threads_;
  int width_;
  int height_;
};

/// A block's own rows of a tensor of sums, from column `left` on. It keeps them in registers if
/// they fit. They start at zero.
class PartialSums {
 public:
  PartialSums(const Rows& rows, Tensor all, Expr top, Expr left = 0);

  Element operator()(const Expr& i, const Expr& j) const;
  void write() const;

 private:
  const Rows& rows_;
  Tensor all_;
  Expr top_, left_;
  Tile own_;
};

}  // namespace tilewright::ops
