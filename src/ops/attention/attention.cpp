#include <fmt/format.h>

#include "cpu/thread_pool.h"
#include "ops/attention/problem.h"
#include "ops/attention/ring.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

/// Up to so many queries in a sequence, heads are folded.
constexpr int kFewQueries = 64;

/// Sets the first ticket. Unlike a plain clearing of memory, it overlaps its neighbours.
struct FirstTicketRecipe {
  static Kernel build() {
    KernelBuilder kernel("first_ticket");
    const Tensor tickets = kernel.input("tickets", i32, {1});
    launch_dependent(1, 32, [&](const Expr& /*block*/) { clear(tickets); });
    return kernel.finish();
  }
  bool operator==(const FirstTicketRecipe&) const = default;
};

bool suits_ring(const Strided& heads) {
  return suits_tma(heads) && heads.shape[3] * heads.type.bytes() % 16 == 0;
}

/// The number that ends soonest, if jobs run in rounds and each has some steps' worth of overhead.
int64_t choose_splits(int64_t jobs, int64_t steps, int64_t at_once) {
  constexpr int64_t kOfJob = 2;
  constexpr int64_t kOfMerging = 3;
  const auto cost = [&](int64_t splits) {
    return pieces(jobs * splits, at_once) * (pieces(steps, splits) + kOfJob) +
           (splits > 1 ? kOfMerging : 0);
  };
  int64_t best = 1;
  for (int64_t splits = 2; splits <= kMostSplits && jobs * splits <= 8 * at_once; ++splits) {
    if (cost(splits) * 21 < cost(best) * 20) best = splits;  // A gain under 5% is not worth it.
  }
  return best;
}

class Forward {
 public:
  Forward(Call& call, const AttentionProblem& problem, const AttentionOptions& options,
          const Attended& results)
      : call_(call), p_(problem), form_{problem.form, results.out.type}, results_(results) {
    const std::array given{options.q_descale, options.k_descale, options.v_descale};
    for (size_t i = 0; i < given.size(); ++i) {
      if (given.at(i)) descales_.at(i) = as_descales(format("{}_descale", "qkv"[i]), *given.at(i));
      form_.has_descales.at(i) = given.at(i) && p_.sequences > 0;
    }
  }

  /// For sequences of about so many queries.
  void launch(int64_t queries, std::optional<int64_t> given_splits) const {
    const Machine& machine = call_.machine();
    const bool is_cpu = machine.target.kind == Target::Host;
    const bool is_few = queries <= kFewQueries;
    ForwardForm form = form_;
    if (is_few) form.fold = static_cast<int>(p_.group());

    const auto start = [&](auto recipe, int keys, int64_t at_once, const auto& run) {
      Lines lines = p_.lines(AttentionOperands::Queries, recipe.rows, form.fold);
      const int64_t steps = pieces(p_.reach(recipe.rows / form.fold), keys);
      const int64_t splits = given_splits.value_or(choose_splits(lines.items(), steps, at_once));
      if (lines.items() > kLongestSide / splits) call_.refuse("the call has too many tiles");
      lines.tiles *= splits;
      if (is_few) lines.section = lines.count;  // Neighbouring heads read neighbouring memory.
      recipe.form.is_split = splits > 1;
      with_results(splits, [&](const Strided& out, const Strided& sums) {
        const auto& [q, k, v] = descales_;
        run(recipe, lines.items(),
            p_.operands(lines,
                        {q.flat(), q.strides[0], q.strides[1], k.flat(), k.strides[0], k.strides[1],
                         v.flat(), v.strides[0], v.strides[1], splits, out, sums}));
      });
    };
    const int width = std::max(form.dim, form.value_dim);
    if (!is_cpu && machine.target.gpu.is_hopper() && width <= kWidestHead && suits_ring(p_.q) &&
        suits_ring(p_.k) && suits_ring(p_.v)) {
      const RingAttentionRecipe recipe{form, is_few ? 64 : 128};
      return start(recipe, recipe.keys(), machine.processors,
                   [&](const auto&... all) { launch_persistent(all...); });
    }
    PlainAttentionRecipe recipe{form, 64, width > 128 ? 32 : 64, 2};
    if (width > kWidestHead && !machine.target.gpu.is_hopper()) recipe = {form, 32, 16, 2};
    if (is_cpu) recipe = {form, queries * form.fold <= 4 ? 4 : (is_few ? 16 : 128), 128, 2};
    start(recipe, recipe.keys, is_cpu ? cpu::thread_count() : 2 * machine.processors,
          [&](const auto& own, int64_t /*items*/, const auto& all) { call_.launch(own, all); });
  }

 private:
  /// As sequences x heads of `k`.
  Strided as_descales(const std::string& name, const TensorView& given) const {
    TensorView vector = given;
    static constexpr std::array<int64_t, 1> kOne{1};
    if (given.shape.empty()) vector.shape = kOne, vector.strides = nullptr;
    Strided matrix = call_.matrix(name, vector, std::array{f32});
    if (given.shape.size() > 2 || (matrix.rows() != 1 && matrix.rows() != p_.sequences) ||
        (matrix.columns() != 1 && matrix.columns() != p_.key_heads())) {
      call_.refuse(format(
          "`{}` must broadcast to ({}, {}), the sequences and the heads of `k`, but has shape ({})",
          name, p_.sequences, p_.key_heads(), fmt::join(given.shape, ", ")));
    }
    for (size_t d = 0; d < 2; ++d) matrix.strides.at(d) *= matrix.shape.at(d) > 1 ? 1 : 0;
    return matrix;
  }

  void launch_persistent(const RingAttentionRecipe& recipe, int64_t items,
                         std::vector<Operand> operands) const {
    const int64_t blocks = std::min<int64_t>(items, call_.machine().processors);
    const Strided tickets = call_.workspace(i32, 1, 1).flat();
    if (blocks < items || call_.is_rehearsal()) call_.launch(FirstTicketRecipe(), {tickets});
    operands.insert(operands.end(), {tickets, blocks});
    call_.launch(recipe, operands);
  }

  /// Gives `run` what a kernel writes, and merges that if it is in parts.
  void with_results(int64_t splits,
                    const std::function<void(const Strided&, const Strided&)>& run) const {
    const auto [batch, length, heads, _] = p_.q.shape;
    const int64_t rows = batch * length * heads;
    const int64_t width = form_.value_dim;
    const Array& out = results_.out;
    if (splits == 1)
      return run(shaped(out, {batch, length, heads, width}),
                 shaped(results_.lse, {batch, length, heads, 1}));
    const Strided parts = call_.workspace(f32, splits * rows, width);
    const Strided sums = call_.workspace(f32, splits * rows, 2);
    run(shaped(parts, {splits * batch, length, heads, width}),
        shaped(sums, {splits * batch, length, heads, 2}));
    call_.launch(MergeRecipe{out.type, form_.value_dim, form_.sinks},
                 {heads, shaped(parts, {splits, rows, width}), shaped(sums, {splits, rows, 2}),
                  p_.sinks, as_matrix(out), shaped(results_.lse, {rows})});
  }

  Call& call_;
  const AttentionProblem& p_;
  ForwardForm form_;
  const Attended& results_;
  std::array<Strided, 3> descales_;
};

}  // namespace

Attended attention(const TensorView& q, const TensorView& k, const TensorView& v,
                   const AttentionOptions& options, const LaunchOptions& launch, const Loc& loc) {
  Call call("attention", q, launch, loc);
  const AttentionProblem problem(call, q, k, v, options, std::array{bf16, f16, e4m3},
                                 2 * kWidestHead);
  const Type type = options.out_dtype.value_or(q.type == f16 ? f16 : bf16);
  call.expect_type("out_dtype", type, kFloats);
  if (options.splits) call.expect_within("splits", *options.splits, 1, kMostSplits);
  Attended results{call.output(type, with_columns(q, problem.form.value_dim)),
                   call.output(f32, rows_of(q))};
  const Forward forward(call, problem, options, results);
  if (as_matrix(results.out).is_empty()) return results;
  if (!call.is_rehearsal()) {
    forward.launch(problem.queries(), options.splits);
    return results;
  }
  for (const int64_t queries : {1, kFewQueries, kFewQueries + 1}) {
    for (const int64_t splits : {1, 2}) forward.launch(queries, options.splits.value_or(splits));
  }
  return results;
}

}  // namespace tilewright::ops
