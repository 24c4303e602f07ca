#include "ops/hyper/split.h"

#include <cmath>
#include <limits>

#include "ops/hyper/split_kernels.h"
#include "ops/norm/kernels.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

constexpr int64_t kMostIterations = 1000;

Strided read_floats(Call& call, std::string_view name, const TensorView& tensor, int64_t length) {
  call.expect_type(name, tensor.type, std::array{f32});
  return call.vector(name, tensor, length);
}

Strided unless_empty(const Strided& matrix) { return matrix.is_empty() ? Strided() : matrix; }

Mixes mixes_in(const Call& call, const TensorView& tensor) {
  for (Mixes mixes{1}; mixes.streams <= kMostStreams; ++mixes.streams) {
    if (mixes.count() == tensor.shape.back()) return mixes;
  }
  call.refuse(format("`mixes` must have C (C + 2) columns for 1 to {} streams C, but has {}",
                     kMostStreams, tensor.shape.back()));
}

}  // namespace

Splitter::Splitter(Call& call, const Tokens& tokens, const Mixes& mixes, const TensorView& scale,
                   const TensorView& base, const SinkhornOptions& options)
    : call_(call),
      tokens_(tokens),
      mixes_(mixes),
      scale_(read_floats(call, "scale", scale, mixes.parts())),
      base_(read_floats(call, "base", base, mixes.count())),
      options_(options) {
  call.expect_within("iterations", options.iterations, 1, kMostIterations);
  call.expect_not_negative("eps", options.eps);
  if (!(std::abs(options.post_factor) <= std::numeric_limits<float>::max()))
    call.refuse(format("`post_factor` must be finite in float32, but is {}", options.post_factor));
}

std::vector<Operand> Splitter::operands(std::initializer_list<Operand> rest) const {
  std::vector<Operand> all{scale_, base_, options_.iterations, options_.eps, options_.post_factor};
  all.insert(all.end(), rest);
  return all;
}

Mixing Splitter::allocate() const {
  return {call_.output(f32, tokens_.shape({mixes_.streams})),
          call_.output(f32, tokens_.shape({mixes_.targets()})),
          call_.output(f32, tokens_.shape({mixes_.targets(), mixes_.targets()}))};
}

std::vector<Operand> Splitter::operands(const Strided& mixes, const Mixing& into) const {
  return operands({mixes, tokens_.rows(into.pre), unless_empty(tokens_.rows(into.post)),
                   unless_empty(tokens_.rows(into.comb))});
}

Splitter::Gradients Splitter::read(const MixingGradientsView& given) const {
  const int count = mixes_.streams;
  if (mixes_.is_last_step && (given.post || given.comb))
    call_.refuse("the last step has no `post` and no `comb`, so leave their gradients out");
  return {tokens_.floats("d_pre", given.pre, {count}),
          tokens_.floats("d_post", given.post, {count}),
          tokens_.floats("d_comb", given.comb, {count, count})};
}

void Splitter::differentiate(const Gradients& given, const Strided& mixes, const Strided& d_mixes,
                             const Array& d_scale, const Array& d_base) const {
  if (tokens_.count() == 0) {
    call_.clear(as_matrix(d_scale));
    call_.clear(as_matrix(d_base));
    return;
  }
  const SplitBackwardRecipe recipe{mixes_, !given.pre.is_absent(), !given.post.is_absent(),
                                   !given.comb.is_absent()};
  const int64_t divisions = (2 * options_.iterations - 1) * mixes_.streams;
  const Strided divisors =
      recipe.has_comb ? call_.workspace(f32, tokens_.count(), divisions) : Strided();
  const int64_t blocks = pieces(tokens_.count(), SplitBackwardRecipe::kTokens);
  const Strided to_scale = call_.workspace(f32, blocks, mixes_.parts());
  const Strided to_base = call_.workspace(f32, blocks, mixes_.count());
  call_.launch(recipe, operands({mixes, given.pre, given.post, given.comb, divisors, d_mixes,
                                 to_scale, to_base}));
  call_.launch(SumRowsRecipe(), {to_scale, as_matrix(d_scale).flat()});
  call_.launch(SumRowsRecipe(), {to_base, as_matrix(d_base).flat()});
}

Mixing hc_split_sinkhorn(const TensorView& mixes, const TensorView& scale, const TensorView& base,
                         const SinkhornOptions& options, const LaunchOptions& launch,
                         const Loc& loc) {
  Call call("hc_split_sinkhorn", mixes, launch, loc);
  const Tokens tokens(call, "mixes", mixes, 1);
  const Splitter splitter(call, tokens, mixes_in(call, mixes), scale, base, options);
  const Strided rows = tokens.floats("mixes", mixes, {splitter.mixes().count()});
  Mixing result = splitter.allocate();
  if (tokens.count() > 0)
    call.launch(SplitRecipe{splitter.mixes(), false}, splitter.operands(rows, result));
  return result;
}

SinkhornGradients hc_split_sinkhorn_backward(const MixingGradientsView& d_mixing,
                                             const TensorView& mixes, const TensorView& scale,
                                             const TensorView& base, const SinkhornOptions& options,
                                             const LaunchOptions& launch, const Loc& loc) {
  Call call("hc_split_sinkhorn_backward", mixes, launch, loc);
  const Tokens tokens(call, "mixes", mixes, 1);
  const Splitter splitter(call, tokens, mixes_in(call, mixes), scale, base, options);
  const int count = splitter.mixes().count();
  const Strided rows = tokens.floats("mixes", mixes, {count});
  const Splitter::Gradients given = splitter.read(d_mixing);
  SinkhornGradients d{call.output(f32, tokens.shape({count})),
                      call.output(f32, {splitter.mixes().parts()}), call.output(f32, {count})};
  splitter.differentiate(given, rows, tokens.rows(d.mixes), d.scale, d.base);
  return d;
}

}  // namespace tilewright::ops
