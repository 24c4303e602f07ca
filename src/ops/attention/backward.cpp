#include "ops/attention/gradients.h"
#include "ops/attention/incoming.h"
#include "ops/attention/problem.h"

namespace tilewright::ops {
namespace {

/// The sums of both gradients of wide keys and values would not fit a thread's registers.
std::vector<GradientRecipe> recipes_for(const AttentionForm& form, const Target& target) {
  using enum GradientRecipe::Of;
  if (target.kind == Target::Host)
    return {{form, Queries, 128, 128, 2}, {form, KeysAndValues, 128, 128, 2}};
  const bool is_hopper = target.gpu.is_hopper();
  const int columns = form.dim + form.value_dim;
  const int rows = is_hopper ? 128 : (columns > 256 ? 32 : 64);
  const int others = (columns > 384 ? 32 : 64) / (is_hopper ? 1 : 2);
  const int stages = is_hopper ? 3 : 2;
  const GradientRecipe of_queries{form, Queries, rows, is_hopper && columns <= 256 ? 128 : others,
                                  2};
  if (columns <= 256) return {of_queries, {form, KeysAndValues, rows, others, stages}};
  return {of_queries, {form, Keys, rows, others, stages}, {form, Values, rows, others, stages}};
}

}  // namespace

AttentionGradients attention_backward(const TensorView& d_out, const TensorView& q,
                                      const TensorView& k, const TensorView& v,
                                      const TensorView& out, const TensorView& lse,
                                      const AttentionOptions& options, const MaybeTensor& d_lse,
                                      const LaunchOptions& launch, const Loc& loc) {
  Call call("attention_backward", q, launch, loc);
  if (options.page_table || options.q_descale || options.k_descale || options.v_descale)
    call.refuse("there is no gradient through pages or descales");
  const AttentionProblem p(call, q, k, v, options, std::array{bf16, f16}, kWidestHead);
  const Incoming incoming(call, q, p.form.value_dim, d_out, out, lse, d_lse);
  const auto gradient = [&](const TensorView& of) {
    return call.output(of.type, {of.shape.begin(), of.shape.end()});
  };
  AttentionGradients all{gradient(q), gradient(k), gradient(v),
                         call.output(f32, {options.sinks ? p.heads() : 0})};
  if (as_matrix(all.q).is_empty() || as_matrix(all.k).is_empty()) {
    for (const Array* each : {&all.q, &all.k, &all.v, &all.sinks}) call.clear(as_matrix(*each));
    return all;
  }

  const auto [divisors, means] = incoming.facts(call, p.sinks, all.sinks);
  const auto target = [&](const Array& array) { return as_heads(call, "", array, kFloats); };
  AttentionForm form = p.form;
  form.has_idle_queries = !form.is_ragged() && p.has_idle_queries();
  for (const GradientRecipe& recipe : recipes_for(form, call.machine().target)) {
    using enum GradientRecipe::Of;
    const Strided kept =
        recipe.of == Values ? Strided() : target(recipe.of == Queries ? all.q : all.k);
    call.launch(recipe,
                p.operands(p.lines(recipe.side(), recipe.rows),
                           {incoming.d_out, divisors, recipe.of == Values ? Strided() : means, kept,
                            recipe.of >= Values ? target(all.v) : Strided()}));
  }
  return all;
}

}  // namespace tilewright::ops
