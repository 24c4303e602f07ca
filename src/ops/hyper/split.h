// From a token's mixes to the coefficients of its streams, and back.
#pragma once

#include "ops/hyper/streams.h"

namespace tilewright::ops {

/// The mixes are three parts: those of `pre`, `post` and `comb`. The last step has only the first.
struct Mixes {
  int streams;
  bool is_last_step = false;

  int count() const { return is_last_step ? streams : streams * (streams + 2); }
  int parts() const { return is_last_step ? 1 : 3; }
  int part_of(int mix) const { return std::min(mix / streams, 2); }
  /// Room for a token's sums, in whole vectors so that no number of tokens needs its own variant.
  int sum_columns() const { return (count() + 4) / 4 * 4; }
  /// The extent of `post`, and both of `comb`.
  int targets() const { return is_last_step ? 0 : streams; }
  bool operator==(const Mixes&) const = default;
};

/// The parameters with which every kernel that splits mixes starts.
struct SplitParameters {
  SplitParameters(KernelBuilder& kernel, const Mixes& mixes);

  /// Of a token's mix number `n`.
  Expr logit(const Expr& n, const Expr& mix) const;
  Expr pre(const Expr& logit) const;

  int streams;
  Tensor scale, base;
  Expr iterations, eps, post_factor;
};

/// A token's *sums* are those of its squares, and of its products with each row of the weight. This
/// gives the factor by which the latter become mixes.
Expr norm_factor(const Expr& squares, const Expr& columns, const Expr& eps);

/// The checked arguments of a split, and its launches.
class Splitter {
 public:
  Splitter(Call& call, const Tokens& tokens, const Mixes& mixes, const TensorView& scale,
           const TensorView& base, const SinkhornOptions& options);

  const Mixes& mixes() const { return mixes_; }
  /// Those of `SplitParameters`, and then the rest.
  std::vector<Operand> operands(std::initializer_list<Operand> rest) const;
  /// Those and the `SplitResults`.
  std::vector<Operand> operands(const Strided& mixes, const Mixing& into) const;

  Mixing allocate() const;

  /// Dense matrices with a row for each token, or absent.
  struct Gradients {
    Strided pre, post, comb;
  };
  Gradients read(const MixingGradientsView& given) const;
  /// With no tokens, it only clears the parameters' gradients.
  void differentiate(const Gradients& given, const Strided& mixes, const Strided& d_mixes,
                     const Array& d_scale, const Array& d_base) const;

 private:
  Call& call_;
  const Tokens& tokens_;
  Mixes mixes_;
  Strided scale_, base_;
  SinkhornOptions options_;
};

}  // namespace tilewright::ops
