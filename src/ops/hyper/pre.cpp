// The step before a layer: it finds the coefficients of the streams, and the layer's input.
#include "ops/hyper/pre_gradients.h"
#include "ops/hyper/projection.h"
#include "ops/hyper/split_kernels.h"
#include "ops/norm/kernels.h"
#include "ops/tensors.h"
#include "support/check.h"

namespace tilewright::ops {
namespace {

/// With fewer, the streams stay in the L2 cache between two launches, and filling the clusters'
/// registers would take longer than the work.
constexpr int64_t kFewestResidentTokens = 256;

Mixes mixes_for(const Call& call, const Streams& streams, const TensorView& weight) {
  const Mixes mixes{streams.count, !weight.shape.empty() && weight.shape[0] == streams.count};
  call.expect_shape("weight", weight, {mixes.count(), streams.columns()},
                    format("or {} rows for the last step", streams.count));
  return mixes;
}

/// The arguments that both passes have, checked.
struct Pre {
  Pre(Call& call, const TensorView& given, const MhcParameters& p, const SinkhornOptions& options,
      double norm_eps)
      : call(call),
        streams(streams_of(call, "x", given)),
        tokens(call, "x", given, 2),
        x(tokens.rows("x", given, streams.type, {streams.count, streams.width})),
        mixes(mixes_for(call, streams, p.weight)),
        weight(call.dense(call.matrix("weight", p.weight, std::array{f32}))),
        splitter(call, tokens, mixes, p.scale, p.base, options),
        eps(norm_eps) {
    call.expect_not_negative("norm_eps", eps);
  }

  Strided weight_by_stream() const {
    return shaped(weight, {mixes.count(), streams.count, streams.width});
  }
  Strided room_for_sums(int64_t parts) const {
    const int sums = mixes.sum_columns();
    return shaped(call.workspace(f32, parts * tokens.count(), sums), {tokens.count(), parts, sums});
  }
  /// Those of a kernel that splits these sums, and then the rest.
  std::vector<Operand> splitting(const Strided& sums, const MhcInput& result,
                                 std::initializer_list<Operand> rest = {}) const {
    std::vector<Operand> all = splitter.operands(tokens.rows(result.mixes), result.mixing);
    all.insert(all.end(), {sums, streams.columns(), eps});
    all.insert(all.end(), rest);
    return all;
  }

  void run_resident(const ResidentRecipe& recipe, const MhcInput& result) const {
    const Strided sums = room_for_sums(recipe.parts());
    const Strided words = by_stream(x.as(u32), {u32, streams.count, streams.width / 2});
    const int64_t clusters = recipe.clusters(tokens.count(), call.machine().processors);
    call.launch(recipe, splitting(sums, result,
                                  {words, weight_by_stream(), clusters, tokens.rows(result.y)}));
  }

  void run_in_two_passes(const MhcInput& result) const {
    const ProjectionRecipe recipe{streams, mixes, call.machine().target.kind == Target::Host};
    const Strided sums = room_for_sums(recipe.parts(tokens.count(), call.machine().processors));
    call.launch(recipe, {x, weight, sums});
    call.launch(SplitRecipe{mixes, true}, splitting(sums, result));
    call.launch(CollapseRecipe{streams},
                {by_stream(x, streams), tokens.rows(result.mixing.pre), tokens.rows(result.y)});
  }

  void sum_gradients(const Strided& dy, const Strided& factors, const MhcPreGradients& d) const {
    const PreGradientsRecipe recipe{streams, mixes};
    // A rehearsal's few tokens stand for enough to be divided.
    const int64_t groups = recipe.groups(call.is_rehearsal() ? kLongestSide : tokens.count(),
                                         call.machine().processors);
    const Strided dw = groups == 1 ? as_matrix(d.weight)
                                   : call.workspace(f32, groups, mixes.count() * streams.columns());
    call.launch(recipe, {by_stream(x, streams), dy, weight_by_stream(), factors,
                         by_stream(tokens.rows(d.x), streams),
                         shaped(dw, {groups, mixes.count(), streams.count, streams.width})});
    if (groups > 1) call.launch(SumRowsRecipe(), {dw, as_matrix(d.weight).flat()});
  }

  Call& call;
  Streams streams;
  Tokens tokens;
  Strided x;
  Mixes mixes;
  Strided weight;
  Splitter splitter;
  double eps;
};

}  // namespace

MhcInput mhc_pre(const TensorView& x, const MhcParameters& parameters,
                 const SinkhornOptions& options, const NormOptions& norm,
                 const LaunchOptions& launch, const Loc& loc) {
  Call call("mhc_pre", x, launch, loc);
  const Pre pre(call, x, parameters, options, norm.eps);
  MhcInput result{call.output(x.type, pre.tokens.shape({pre.streams.width})),
                  pre.splitter.allocate(), call.output(f32, pre.tokens.shape({pre.mixes.count()}))};
  if (pre.tokens.count() == 0) return result;

  const ResidentRecipe resident{pre.streams, pre.mixes};
  const bool is_resident = resident.suits(call.machine(), pre.x) &&
                           (pre.tokens.count() >= kFewestResidentTokens || call.is_rehearsal());
  if (is_resident) pre.run_resident(resident, result);
  if (!is_resident || call.is_rehearsal()) pre.run_in_two_passes(result);
  return result;
}

MhcPreGradients mhc_pre_backward(const MhcInputGradientsView& d_input, const TensorView& x,
                                 const MhcParameters& parameters, const TensorView& mixes,
                                 const SinkhornOptions& options, const NormOptions& norm,
                                 const LaunchOptions& launch, const Loc& loc) {
  Call call("mhc_pre_backward", x, launch, loc);
  const Pre pre(call, x, parameters, options, norm.eps);
  const Streams& s = pre.streams;
  const int count = pre.mixes.count();
  const int64_t tokens = pre.tokens.count();
  const Strided dy = pre.tokens.rows("dy", d_input.y, s.type, {s.width});
  const Strided saved = pre.tokens.floats("mixes", mixes, {count});
  const Strided direct = pre.tokens.floats("d_mixes", d_input.mixes, {count});
  Splitter::Gradients given = pre.splitter.read(d_input.mixing);
  MhcPreGradients d{call.output(s.type, pre.tokens.shape({s.count, s.width})),
                    call.output(f32, {count, s.columns()}), call.output(f32, {pre.mixes.parts()}),
                    call.output(f32, {count})};
  if (tokens == 0) {
    for (const Array* each : {&d.weight, &d.scale, &d.base}) call.clear(as_matrix(*each));
    return d;
  }

  const Strided d_pre = call.workspace(f32, tokens, s.count);
  const Strided norm_factors = call.workspace(f32, tokens, 1).flat();
  call.launch(PreDotsRecipe{s, !given.pre.is_absent()},
              {by_stream(pre.x, s), dy, given.pre, norm.eps, d_pre, norm_factors});
  given.pre = d_pre;
  const Strided d_mixes = call.workspace(f32, tokens, count);
  pre.splitter.differentiate(given, saved, d_mixes, d.scale, d.base);
  const Strided factors = call.workspace(f32, tokens, Factors{pre.mixes}.columns());
  call.launch(PreFactorsRecipe{pre.mixes, !direct.is_absent()},
              pre.splitter.operands({saved, d_mixes, direct, norm_factors, s.columns(), factors}));
  pre.sum_gradients(dy, factors, d);
  return d;
}

}  // namespace tilewright::ops
