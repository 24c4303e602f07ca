#include "cpu/thread_pool.h"
#include "ops/attention/incoming.h"
#include "ops/latent/kernels.h"
#include "ops/latent/problem.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

constexpr std::array kHalves{bf16, f16};

/// The largest whose tiles fit, if there are `copies` of the rows' tile.
LatentTiling tiling_for(const Call& call, const LatentProblem& p, int copies) {
  const Target& target = call.machine().target;
  if (target.kind == Target::Host) return {p.heads() <= 16 ? 16 : 64, kStep};
  const int64_t row_bytes = int64_t{2} * LatentTile::width(p.form);
  const int64_t of_values = int64_t{2} * LatentTile::padded(p.form.value_dim);
  for (const LatentTiling t : {LatentTiling{64, 64}, {64, 32}, {32, 32}, {16, 32}, {16, 16}}) {
    const int64_t of_weights = copies * t.rows * t.keys * 2;
    if ((t.rows + t.keys) * row_bytes + (copies - 1) * t.rows * of_values + of_weights + 2560 <=
        target.gpu.shared_bytes())
      return t;
  }
  call.refuse(
      format("rows of {} columns do not fit the shared memory of {}", p.form.dim(), target.str()));
}

/// Where lengths are unknown, some lines are likely to be much longer than others.
bool gains_by_splitting(const LatentProblem& p, int64_t lines, int64_t teams) {
  constexpr int64_t kOfMerging = 4;
  const int64_t each = p.steps() + kLineOverhead;
  const int64_t split = pieces(lines * each, teams) + kLineOverhead + kOfMerging;
  if (p.form.has_lengths && !p.form.is_sparse) return p.steps() > 4 * kOfMerging || split < each;
  return split * 21 < pieces(lines, teams) * each * 20;  // A gain under 5% is not worth it.
}

void launch_forward(Call& call, const LatentProblem& p, const Attended& attended,
                    std::optional<bool> splits) {
  const Machine& machine = call.machine();
  const bool is_cpu = machine.target.kind == Target::Host;
  const bool is_staged =
      !is_cpu && machine.target.gpu.is_hopper() && StagedLatentRecipe::takes(p.form);
  const LatentTiling tiling = tiling_for(call, p, 1);
  Teams teams =
      Teams::of_tiles(p.lists, p.rows, is_staged ? StagedLatentRecipe::kRows : tiling.rows);
  const int64_t lines = teams.count;
  const int64_t at_once = std::clamp<int64_t>(
      (is_cpu ? cpu::thread_count() : machine.processors) / teams.members, 1, kMostSplitTeams);
  LatentForm form = p.form;
  form.is_split = lines <= kMostSplitLines && lines * p.steps() <= INT32_MAX / 2 &&
                  splits.value_or(gains_by_splitting(p, lines, at_once));
  if (is_staged) teams.count = std::min(lines, at_once);

  LatentResults results{shaped(attended.out, {p.lists, p.rows, form.value_dim}),
                        shaped(attended.lse, {p.lists, p.rows})};
  if (form.is_split) {
    teams.count = at_once;
    const int64_t rows = std::min(teams.band_rows, p.rows);
    const auto parts = [&](int64_t columns) {
      return shaped(call.workspace(f32, 2 * at_once * rows, columns), {2 * at_once, rows, columns});
    };
    results.parts = parts(form.value_dim), results.part_sums = parts(2);
    results.plan = call.workspace(i32, 1, plan_size(lines, at_once)).flat();
  }
  const std::vector<Operand> operands = p.operands(teams, results);
  if (form.is_split) call.launch(LatentSplitRecipe{form, LatentSplitRecipe::Plan}, operands);
  if (is_staged && NarrowLatentRecipe::takes(form, p.rows)) {
    call.launch(NarrowLatentRecipe{form, static_cast<int>(round_up(p.rows, 16))}, operands);
  } else if (is_staged) {
    call.launch(StagedLatentRecipe{form}, operands);
  } else {
    call.launch(PlainLatentRecipe{form, tiling, is_cpu ? kWidestLatent : 512}, operands);
  }
  if (form.is_split) call.launch(LatentSplitRecipe{form, LatentSplitRecipe::Merge}, operands);
}

Attended attend(Call& call, const LatentProblem& p, const TensorView& q,
                std::optional<bool> splits) {
  Attended attended{call.output(p.form.type(), with_columns(q, p.form.value_dim)),
                    call.output(f32, rows_of(q))};
  if (as_matrix(attended.out).is_empty()) return attended;
  if (!call.is_rehearsal() || splits == false) {
    launch_forward(call, p, attended, splits);
    return attended;
  }
  LatentProblem one = p;
  one.lists = 1;  // So that it can be split.
  for (const bool is_split : {false, true}) launch_forward(call, one, attended, is_split);
  return attended;
}

}  // namespace

Attended latent_attention(const TensorView& q, const TensorView& kv, int64_t value_dim,
                          const LatentOptions& options, const LaunchOptions& launch,
                          const Loc& loc) {
  Call call("latent_attention", q, launch, loc);
  LatentProblem p(call, q, value_dim, std::array{bf16, f16, e4m3}, options.scale, options.sinks,
                  options.causal);
  p.use_sequences(kv, options);
  return attend(call, p, q, options.split_keys);
}

Attended sparse_attention(const TensorView& q, const TensorView& kv, const TensorView& indices,
                          int64_t value_dim, const SparseOptions& options,
                          const LaunchOptions& launch, const Loc& loc) {
  Call call("sparse_attention", q, launch, loc);
  LatentProblem p(call, q, value_dim, kHalves, options.scale, options.sinks, options.causal);
  p.use_indices(kv, indices, options.lengths);
  return attend(call, p, q, options.split_keys);
}

Attended sparse_decode(const TensorView& q, const TensorView& cache, const TensorView& indices,
                       int64_t value_dim, const SparseDecodeOptions& options,
                       const LaunchOptions& launch, const Loc& loc) {
  Call call("sparse_decode", q, launch, loc);
  LatentProblem p(call, q, value_dim, kHalves, options.scale, options.sinks, false);
  p.use_pools(cache, indices, options);
  return attend(call, p, q, options.split_keys);
}

SparseGradients sparse_attention_backward(const TensorView& d_out, const TensorView& q,
                                          const TensorView& kv, const TensorView& indices,
                                          const TensorView& out, const TensorView& lse,
                                          const SparseOptions& options, const MaybeTensor& d_lse,
                                          const LaunchOptions& launch, const Loc& loc) {
  Call call("sparse_attention_backward", q, launch, loc);
  const int64_t value_dim = out.shape.empty() ? 0 : out.shape.back();
  LatentProblem p(call, q, value_dim, kHalves, options.scale, options.sinks, options.causal);
  p.use_indices(kv, indices, options.lengths);
  const Incoming incoming(call, q, p.form.value_dim, d_out, out, lse, d_lse);
  SparseGradients all{call.output(q.type, with_columns(q, p.form.dim())),
                      call.output(q.type, with_columns(kv, p.form.dim())),
                      call.output(f32, {options.sinks ? q.shape[2] : 0})};
  const Strided d_kv = as_matrix(all.kv);
  if (as_matrix(all.q).is_empty() || d_kv.is_empty()) {
    for (const Array* each : {&all.q, &all.kv, &all.sinks}) call.clear(as_matrix(*each));
    return all;
  }

  const Target& target = call.machine().target;
  const LatentTiling tiling = tiling_for(call, p, 2);
  const bool is_hopper = target.kind != Target::Host && target.gpu.is_hopper() &&
                         tiling == LatentTiling{64, 64} && value_dim % 64 == 0 &&
                         p.form.dim() % 64 == 0;
  const auto by_list = [&](void* data, int64_t columns) {
    return dense_tensor(data, q.type, q.device, {p.lists, p.rows, columns});
  };
  const Strided sums = call.workspace(f32, d_kv.rows(), LatentTile::width(p.form));
  call.clear(sums);
  const auto [divisors, means] = incoming.facts(call, p.sinks, all.sinks);
  std::vector<Operand> operands = p.operands(Teams::of_tiles(p.lists, p.rows, tiling.rows), {});
  operands.insert(operands.end(),
                  {by_list(call.dense(call.matrix("d_out", d_out, kHalves)).data, value_dim),
                   divisors, means, by_list(all.q.data, p.form.dim()), sums});
  call.launch(SparseGradientRecipe{p.form, tiling, is_hopper}, operands);
  call.launch(KeyGradientRecipe{p.form, is_hopper}, {sums, d_kv});
  return all;
}

}  // namespace tilewright::ops
