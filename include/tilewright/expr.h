// Expressions: immutable, typed values. Building one emits nothing.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <vector>
#include "tilewright/type.h"

namespace tilewright {

struct ExprNode;

/// A value that is known when the kernel runs. Operators promote both sides to one type and fold
/// constants; operands that do not fit an operator raise a `CompileError`.
class Expr {
 public:
  Expr() = default;  ///< No value.
  Expr(bool value);
  Expr(int value);
  Expr(int64_t value);  ///< An `i32` if it fits.
  Expr(double value);   ///< An `f32`, though it keeps all its digits when it meets an `f64`.
  Expr(const void*) = delete;
  explicit Expr(std::shared_ptr<const ExprNode> node) : node_(std::move(node)) {}

  bool defined() const { return node_ != nullptr; }
  Type type() const;
  /// The value, if this is an integer or boolean constant.
  std::optional<int64_t> as_int() const;
  std::string str() const;

  const ExprNode* get() const { return node_.get(); }
  const ExprNode* operator->() const { return node_.get(); }

 private:
  std::shared_ptr<const ExprNode> node_;
};

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator*(const Expr& a, const Expr& b);
/// Between integers, `/` and `%` round towards minus infinity.
Expr operator/(const Expr& a, const Expr& b);
Expr operator%(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr ceil_div(const Expr& a, const Expr& b);
Expr trunc_div(const Expr& a, const Expr& b);
Expr trunc_mod(const Expr& a, const Expr& b);

Expr operator&(const Expr& a, const Expr& b);
Expr operator|(const Expr& a, const Expr& b);
Expr operator^(const Expr& a, const Expr& b);
Expr operator~(const Expr& a);
Expr operator<<(const Expr& a, const Expr& b);
Expr operator>>(const Expr& a, const Expr& b);
Expr popcount(const Expr& a);

Expr operator==(const Expr& a, const Expr& b);
Expr operator!=(const Expr& a, const Expr& b);
Expr operator<(const Expr& a, const Expr& b);
Expr operator<=(const Expr& a, const Expr& b);
Expr operator>(const Expr& a, const Expr& b);
Expr operator>=(const Expr& a, const Expr& b);
/// A number counts as true unless it is zero. `b` is not evaluated when `a` decides.
Expr operator&&(const Expr& a, const Expr& b);
Expr operator||(const Expr& a, const Expr& b);
Expr operator!(const Expr& a);
/// Evaluates only the chosen side, so it can guard a load.
Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false);

/// To a float: nearest even, saturating in the 8- and 4-bit types. From a float to an integer:
/// towards zero. Between integers: wraps.
Expr cast(Type type, const Expr& value);
Expr reinterpret(Type type, const Expr& value);

/// Values of one type as the lanes of a packed one, the first in the low bits; 64 bits at most.
/// Arithmetic, `min`, `max`, `abs` and casts work on each lane, and a scalar fills them all.
Expr pack(const std::vector<Expr>& lanes);
Expr lane_of(const Expr& packed, int lane);
Expr infinity(Type type);
Expr max_value(Type type);  ///< The largest finite value.
Expr min_value(Type type);  ///< The most negative finite value.

/// A NaN operand is ignored.
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
Expr clamp(const Expr& value, const Expr& low, const Expr& high);
Expr abs(const Expr& x);
/// `a * b + c`, rounded once.
Expr fma(const Expr& a, const Expr& b, const Expr& c);

Expr exp(const Expr& x);
Expr exp2(const Expr& x);
Expr log(const Expr& x);
Expr log2(const Expr& x);
Expr log1p(const Expr& x);
Expr sqrt(const Expr& x);
Expr rsqrt(const Expr& x);
Expr sigmoid(const Expr& x);
Expr tanh(const Expr& x);
Expr sin(const Expr& x);
Expr cos(const Expr& x);
Expr erf(const Expr& x);
Expr pow(const Expr& x, const Expr& y);
Expr floor(const Expr& x);
Expr ceil(const Expr& x);
Expr trunc(const Expr& x);
Expr round(const Expr& x);  ///< Ties go to even.
Expr copysign(const Expr& magnitude, const Expr& sign);
Expr is_nan(const Expr& x);
Expr is_inf(const Expr& x);
Expr is_finite(const Expr& x);

}  // namespace tilewright
