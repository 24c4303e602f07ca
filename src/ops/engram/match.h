// What both engrams share: a score for how well a key matches the hidden state.
#pragma once

#include "ops/call.h"
#include "ops/rows.h"

namespace tilewright::ops {

/// Of each of a block's rows, the score `sum(x k w) / sqrt(d)` with `x` and `k` normalised.
class Match {
 public:
  Match(const Rows& rows, Rows::Value x, Rows::Value k, Rows::Value w, const Expr& eps);

  Expr score(const Expr& i) const;
  /// From the score's gradient to that of `sum(x k w)`, which the others take.
  Expr d_sum(const Expr& i, const Expr& d_score) const;
  Expr dx(const Expr& i, const Expr& j, const Expr& d_sum) const;
  Expr dk(const Expr& i, const Expr& j, const Expr& d_sum) const;
  Expr dw(const Expr& i, const Expr& j, const Expr& d_sum) const;

 private:
  double root_of_width_;
  Rows::Value x_, k_, w_;
  Tile mean_, x_factor_, k_factor_;
};

/// A fragment with an `f32` for each of a block's rows.
Tile for_rows(const Rows& rows, const std::string& name,
              const std::function<Expr(const Expr& i)>& value);
Tile mean_square(const Rows& rows, const std::string& name, const Rows::Value& x);

/// Parameters of any float type, as a dense matrix.
Strided read_parameter(Call& call, std::string_view name, const TensorView& tensor,
                       const Shape& shape);

}  // namespace tilewright::ops
