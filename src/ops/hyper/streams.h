// Tensors that have several residual streams for each token.
#pragma once

#include "ops/call.h"

namespace tilewright::ops {

inline constexpr std::array kStreamTypes{bf16, f16};
/// A thread keeps a token's C x C coefficients in registers.
inline constexpr int kMostStreams = 8;

/// What kernels are compiled for.
struct Streams {
  Type type;
  int count;
  int64_t width;

  int64_t columns() const { return count * width; }
  /// Tokens x streams x width. Tokens may lie any distance apart.
  Tensor declare(KernelBuilder& kernel, const std::string& name, const Expr& tokens) const;
  bool operator==(const Streams&) const = default;
};

/// The leading dimensions of a call's tensors, which count as tokens.
class Tokens {
 public:
  /// All but the last `own` of `first`, which must have that many.
  Tokens(Call& call, std::string_view name, const TensorView& first, size_t own);

  int64_t count() const { return count_; }
  Shape shape(const Shape& own) const;
  /// Checks a tensor with one or two dimensions of its own, and gives it with a row for each token.
  Strided rows(std::string_view name, const TensorView& tensor, Type type, const Shape& own) const;
  /// The same of `f32`, with no gaps.
  Strided floats(std::string_view name, const MaybeTensor& tensor, const Shape& own) const;
  Strided rows(const Array& result) const;

 private:
  Call& call_;
  Shape shape_;
  int64_t count_ = 1;
  std::string reason_;
};

/// Those of ... x C x d.
Streams streams_of(const Call& call, std::string_view name, const TensorView& x);
/// A matrix with a row for each token, as tokens x streams x width.
Strided by_stream(const Strided& rows, const Streams& streams);

/// Each block of such a launch has so many columns of each stream of one token.
inline constexpr int kPieceColumns = 1024;
inline constexpr int kPieceThreads = 128;

/// A dependent launch.
void launch_pieces(const Expr& tokens, int64_t width,
                   const std::function<void(const Expr& token, const Expr& left)>& action);
/// Fragments with a piece of each stream.
std::vector<Tile> load_pieces(const std::string& name, const Tensor& from, const Expr& token,
                              const Expr& left);
/// A token's row of a matrix, in every thread.
std::vector<Expr> load_factors(const std::string& name, const Tensor& from, const Expr& token);
/// Stores the sum of the pieces times their factors, which is rounded once.
void store_mix(const std::vector<Tile>& pieces, const std::vector<Expr>& factors, const Part& to);

/// Takes `x`, an `f32` factor for each token and stream, and a matrix for the weighted sums.
struct CollapseRecipe {
  Streams streams;

  Kernel build() const;
  bool operator==(const CollapseRecipe&) const = default;
};

}  // namespace tilewright::ops
