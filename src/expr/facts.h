// What is known about integers at one place in a program, and what follows from it.
#pragma once

#include <limits>

#include "expr/linear.h"

namespace tilewright {

/// Both ends are included. An end at the limit of `int64_t` is no bound at all.
struct Interval {
  static constexpr int64_t kNone = std::numeric_limits<int64_t>::max();
  int64_t low = -kNone;
  int64_t high = kNone;

  bool within(int64_t least, int64_t most) const { return low >= least && high <= most; }
  bool fits_i32() const { return within(INT32_MIN, INT32_MAX); }
};

/// The value is `remainder` plus a multiple of `modulus`. Modulus 0 means that it is constant.
struct Congruence {
  int64_t modulus = 1;
  int64_t remainder = 0;

  bool is_multiple_of(int64_t n) const { return modulus % n == 0 && remainder % n == 0; }
};

/// "Unknown" is always a safe answer: callers keep the guard, the barrier or the narrower vector.
class Facts {
 public:
  /// `0 <= var < extent`.
  void add_range(const Expr& var, const Expr& extent);
  /// `var` holds the value that `value` has now. Only its bounds and congruence are kept.
  void add_binding(const Expr& var, const Expr& value);
  /// Whatever in `condition` has a load is ignored.
  void assume(const Expr& condition);
  Facts with(const Expr& condition) const;

  /// An equal expression, with every signed integer in normal form. Floats are never reassociated.
  Expr simplify(const Expr& e) const;
  /// The normal form of an `i32` or `i64`.
  Linear linear(const Expr& e) const;
  bool proves(const Expr& condition) const { return is_const(simplify(condition), 1); }
  bool proves_multiple(const Expr& e, int64_t n) const;

  Interval bounds(const Expr& e) const;
  Interval bounds(const Linear& sum) const;
  Congruence congruence(const Expr& e) const;
  Congruence congruence(const Linear& sum) const;
  bool proves_non_negative(const Linear& sum) const { return non_negative(sum, 3); }

 private:
  struct Known {
    Expr atom;
    Interval bounds;
    Congruence congruence;
  };

  const Known* find(const Expr& atom) const;
  Known& entry(const Expr& atom);
  void assume_non_negative(const Linear& sum);
  void assume_equal(const Expr& a, const Expr& b);
  bool non_negative(const Linear& sum, int depth) const;
  bool non_negative_without(const Linear& sum, const Term& term, int depth) const;

  std::vector<Known> known_;
  std::vector<Linear> non_negative_;  ///< Each has two or more terms.
  std::vector<Expr> true_;            ///< Conditions of no other use than to be recognised.

  friend class Simplifier;
};

/// With no facts.
inline Expr simplify(const Expr& e) { return Facts().simplify(e); }

}  // namespace tilewright
