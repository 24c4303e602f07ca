// The normal form of signed integers.
#pragma once

#include "expr/node.h"

namespace tilewright {

struct Term {
  Expr atom;  ///< Anything but a sum, a constant, or a multiple by a constant.
  int64_t coefficient;
};

/// `constant + sum of coefficient * atom`, over the mathematical integers, so atoms of both widths
/// mix. Terms are in structural order, and none has the coefficient 0.
struct Linear {
  int64_t constant = 0;
  std::vector<Term> terms;

  Linear(int64_t constant = 0) : constant(constant) {}
  explicit Linear(const Expr& atom) : terms{{atom, 1}} {}

  bool is_constant() const { return terms.empty(); }
  /// The atom, if the whole is nothing else.
  const Expr* as_atom() const;
  int64_t coefficient(const Expr& atom) const;
  Linear& add(const Linear& other, int64_t times = 1);
  Expr build(Type type) const;

  friend Linear operator+(Linear a, const Linear& b) { return std::move(a.add(b)); }
  friend Linear operator-(Linear a, const Linear& b) { return std::move(a.add(b, -1)); }
  friend Linear operator*(const Linear& a, int64_t k) { return std::move(Linear().add(a, k)); }
  friend bool operator==(const Linear& a, const Linear& b);
};

/// The types that have the normal form. Their overflow is undefined, so algebra is sound on them.
inline bool is_index(Type type) { return type == i32 || type == i64; }

/// Reads sums and multiples as they stand, with no simplification of the atoms.
Linear read_linear(const Expr& e);

}  // namespace tilewright
