// From the totals of a row's weights to its results. A weight is 2^(logit - top), in base 2 like
// the sink.
#pragma once

#include <functional>
#include <optional>

#include "tilewright/language.h"

namespace tilewright::ops {

/// What a product of a query and a key is multiplied by to give such a logit.
Expr slope_for(const Expr& gain);
/// A negative one would turn the softmax's maximum into a minimum, so it gives NaN.
Expr checked_descale(const Expr& given);

/// What the weighted values are multiplied by.
Expr normaliser(const Expr& top, const Expr& sum, const std::optional<Expr>& sink);
Expr log_sum_exp(const Expr& top, const Expr& sum);

/// What several jobs have found for one row, each over its own keys. Beyond `count`, all is zero.
struct PartialResults {
  Expr count;
  int most, columns;
  std::function<Expr(const Expr&part)> top, sum;
  std::function<Expr(const Expr& part, const Expr& column)> total;
};

/// A block's work.
void merge(const PartialResults& parts, const std::optional<Expr>& sink,
           const std::function<Element(const Expr& column)>& out, const Element& lse);

}  // namespace tilewright::ops
