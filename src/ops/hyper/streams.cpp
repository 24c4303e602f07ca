#include "ops/hyper/streams.h"

#include <algorithm>

#include "ops/parameters.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

void expect_dimensions(const Call& call, std::string_view name, const TensorView& tensor,
                       size_t least) {
  if (tensor.shape.size() < least) {
    call.refuse(format("`{}` must have {} or more dimensions, but has {}", name, least,
                       tensor.shape.size()));
  }
}

}  // namespace

Tensor Streams::declare(KernelBuilder& kernel, const std::string& name, const Expr& tokens) const {
  return kernel.input(name, type, {tokens, count, width},
                      {kernel.dynamic(name + "_stride", i64), width, 1});
}

Tokens::Tokens(Call& call, std::string_view name, const TensorView& first, size_t own)
    : call_(call), reason_(format("to go with `{}`", name)) {
  expect_dimensions(call, name, first, own);
  call.expect_usable(name, first, std::array{first.type});
  if (std::ranges::min(first.shape.last(own)) == 0)
    call.refuse(format("`{}` must have at least one element for each token", name));
  shape_.assign(first.shape.begin(), first.shape.end() - static_cast<ptrdiff_t>(own));
  for (const int64_t extent : shape_) count_ *= extent;
}

Shape Tokens::shape(const Shape& own) const {
  Shape whole = shape_;
  whole.insert(whole.end(), own.begin(), own.end());
  return whole;
}

Strided Tokens::rows(std::string_view name, const TensorView& tensor, Type type,
                     const Shape& own) const {
  const std::array types{type};
  call_.expect_shape(name, tensor, shape(own), reason_);
  if (own.size() == 1) return call_.rows(name, tensor, types);

  call_.expect_usable(name, tensor, types);
  const int64_t columns = own[0] * own[1];
  if (columns > kLongestSide)
    call_.refuse(format("`{}` has more than {} elements for each token", name, kLongestSide));
  const Shape merged = shape({columns});
  if (tensor.strides == nullptr)
    return call_.rows(name, {tensor.data, type, merged, nullptr, tensor.device}, types);
  Shape strides(tensor.strides, tensor.strides + merged.size());
  const int64_t innermost = tensor.strides[merged.size()];
  if (own[0] > 1 && strides.back() != own[1] * innermost) {
    const Strided copied = call_.dense(call_.matrix(name, tensor, types));
    return dense_matrix(copied.data, type, copied.device, count_, columns);
  }
  strides.back() = innermost;
  return call_.rows(name, {tensor.data, type, merged, strides.data(), tensor.device}, types);
}

Strided Tokens::floats(std::string_view name, const MaybeTensor& tensor, const Shape& own) const {
  return tensor ? call_.dense(rows(name, *tensor, f32, own)) : Strided();
}

Strided Tokens::rows(const Array& result) const {
  int64_t columns = 1;
  for (size_t d = shape_.size(); d < result.shape.size(); ++d) columns *= result.shape[d];
  return dense_matrix(result.data, result.type, result.device, count_, columns);
}

Streams streams_of(const Call& call, std::string_view name, const TensorView& x) {
  expect_dimensions(call, name, x, 2);
  call.expect_type(name, x.type, kStreamTypes);
  const int64_t count = x.shape.last(2)[0];
  if (count < 1 || count > kMostStreams) {
    call.refuse(format("`{}` must be ... x streams x width with 1 to {} streams, but has {}", name,
                       kMostStreams, count));
  }
  return {x.type, static_cast<int>(count), x.shape.back()};
}

Strided by_stream(const Strided& rows, const Streams& streams) {
  Strided split = rows;
  split.rank = 3;
  split.shape = {rows.rows(), streams.count, streams.width};
  split.strides = {rows.strides[0], streams.width, 1};
  return split;
}

void launch_pieces(const Expr& tokens, int64_t width,
                   const std::function<void(const Expr& token, const Expr& left)>& action) {
  const int64_t across = pieces(width, kPieceColumns);
  launch_dependent(tokens * across, kPieceThreads, [&](const Expr& block) {
    action(block / across, block % across * kPieceColumns);
  });
}

std::vector<Tile> load_pieces(const std::string& name, const Tensor& from, const Expr& token,
                              const Expr& left) {
  std::vector<Tile> loaded;
  for (int i = 0; i < *from.shape()[1].as_int(); ++i) {
    loaded.push_back(fragment(name, from.type(), {kPieceColumns}));
    copy(from.at(token, i, left), loaded.back());
  }
  return loaded;
}

std::vector<Expr> load_factors(const std::string& name, const Tensor& from, const Expr& token) {
  const Expr count = from.shape()[1];
  const Tile row = local(name, f32, {count});
  for (const Expr& i : vectorized(count)) row(i) = from(token, i);
  std::vector<Expr> loaded;
  for (int i = 0; i < *count.as_int(); ++i) loaded.push_back(row(i));
  return loaded;
}

void store_mix(const std::vector<Tile>& pieces, const std::vector<Expr>& factors, const Part& to) {
  const Tile mix = fragment("mix", f32, {kPieceColumns});
  for (const Expr& j : parallel(kPieceColumns)) {
    Expr sum = cast(f32, pieces[0](j)) * factors[0];
    for (size_t i = 1; i < pieces.size(); ++i) sum = fma(cast(f32, pieces[i](j)), factors[i], sum);
    mix(j) = sum;
  }
  copy(mix, to);
}

Kernel CollapseRecipe::build() const {
  KernelBuilder kernel("collapse_streams");
  const Expr tokens = kernel.dynamic("tokens");
  const Tensor x = streams.declare(kernel, "x", tokens);
  const Tensor factors = kernel.input("factors", f32, {tokens, streams.count});
  const Tensor y = kernel.input("y", streams.type, {tokens, streams.width});
  launch_pieces(tokens, streams.width, [&](const Expr& token, const Expr& left) {
    const std::vector<Tile> held = load_pieces("x_piece", x, token, left);
    store_mix(held, load_factors("factor", factors, token), y.at(token, left));
  });
  return kernel.finish();
}

}  // namespace tilewright::ops
