#include "ops/engram/match.h"

#include <cmath>

namespace tilewright::ops {

Match::Match(const Rows& rows, Rows::Value x, Rows::Value k, Rows::Value w, const Expr& eps)
    : root_of_width_(std::sqrt(static_cast<double>(rows.length()))),
      x_(std::move(x)),
      k_(std::move(k)),
      w_(std::move(w)),
      mean_(rows.mean(
          "match", [&](const Expr& i, const Expr& j) { return x_(i, j) * k_(i, j) * w_(i, j); })),
      x_factor_(mean_square(rows, "x_factor", x_)),
      k_factor_(mean_square(rows, "k_factor", k_)) {
  for (const Expr& i : parallel(rows.height())) {
    x_factor_(i) = rsqrt(x_factor_(i) + eps);
    k_factor_(i) = rsqrt(k_factor_(i) + eps);
  }
}

Expr Match::score(const Expr& i) const {
  return mean_(i) * x_factor_(i) * k_factor_(i) * root_of_width_;
}

Expr Match::d_sum(const Expr& i, const Expr& d_score) const {
  return d_score * x_factor_(i) * k_factor_(i) * (1 / root_of_width_);
}

Expr Match::dx(const Expr& i, const Expr& j, const Expr& d_sum) const {
  return d_sum * (k_(i, j) * w_(i, j) - x_(i, j) * (mean_(i) * x_factor_(i) * x_factor_(i)));
}

Expr Match::dk(const Expr& i, const Expr& j, const Expr& d_sum) const {
  return d_sum * (x_(i, j) * w_(i, j) - k_(i, j) * (mean_(i) * k_factor_(i) * k_factor_(i)));
}

Expr Match::dw(const Expr& i, const Expr& j, const Expr& d_sum) const {
  return d_sum * (x_(i, j) * k_(i, j));
}

Tile for_rows(const Rows& rows, const std::string& name,
              const std::function<Expr(const Expr& i)>& value) {
  Tile result = fragment(name, f32, {rows.height()});
  for (const Expr& i : parallel(rows.height())) result(i) = value(i);
  return result;
}

Tile mean_square(const Rows& rows, const std::string& name, const Rows::Value& x) {
  return rows.mean(name, [&](const Expr& i, const Expr& j) { return x(i, j) * x(i, j); });
}

Strided read_parameter(Call& call, std::string_view name, const TensorView& tensor,
                       const Shape& shape) {
  call.expect_shape(name, tensor, shape);
  return call.dense(call.matrix(name, tensor, kFloats));
}

}  // namespace tilewright::ops
