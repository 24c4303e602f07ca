#include "ops/attention/incoming.h"

#include <cmath>
#include <numbers>

#include "ops/attention/operands.h"
#include "ops/norm/kernels.h"

#include "ops/tensors.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

struct RowFactsRecipe {
  Type type, out;
  int value_dim;
  std::optional<Type> sinks;
  bool has_lse_gradient;

  Kernel build() const;
  bool operator==(const RowFactsRecipe&) const = default;
};

Kernel RowFactsRecipe::build() const {
  constexpr int kRows = 32;
  KernelBuilder kernel("attention_rows");
  const std::vector<Expr> sizes{kernel.dynamic("batch"), kernel.dynamic("rows"),
                                kernel.dynamic("heads")};
  const Tensor d_out = declare_heads(kernel, "d_out", type, sizes, value_dim);
  const Tensor result = declare_heads(kernel, "out", out, sizes, value_dim);
  const Tensor lse = kernel.input("lse", f32, sizes);
  const Tensor d_lse = kernel.input("d_lse", f32, sizes);
  const MaybeVector of_heads(kernel, "sinks", sinks, sizes[2]);
  const Tensor divisors = declare_facts(kernel, "divisors", sizes);
  const Tensor means = declare_facts(kernel, "means", sizes);
  const Tensor sink_terms = kernel.input("sink_terms", f32, sizes);

  const Expr tiles = ceil_div(sizes[1], kRows);
  for (const Expr& block : grid({sizes[0] * tiles * sizes[2]})) {
    const Expr head = let("head", trunc_mod(block, sizes[2]));
    const Expr batch = let("batch", trunc_div(block, sizes[2] * tiles));
    const Expr top = let("top", trunc_mod(trunc_div(block, sizes[2]), tiles) * kRows);
    const Tile products = fragment("products", f32, {kRows, value_dim});
    const Tile mean = fragment("mean", f32, {kRows});
    for (auto [i, d] : parallel(kRows, value_dim))
      products(i, d) =
          cast(f32, d_out(batch, top + i, head, d)) * cast(f32, result(batch, top + i, head, d));
    reduce_sum(products, mean);
    for (const Expr& i : parallel(kRows)) {
      const Expr own = let("own", lse(batch, top + i, head));
      const Expr sink = of_heads.value_or(head, -HUGE_VAL);
      const Expr is_empty = own == -infinity(f32);
      const Expr whole = let("whole", sinks ? max(own, sink) + log1p(exp(-abs(own - sink))) : own);
      divisors(batch, head, top + i) = select(is_empty, infinity(f32), whole * std::numbers::log2e);
      const Expr given = has_lse_gradient ? Expr(d_lse(batch, top + i, head)) : 0.0;
      means(batch, head, top + i) =
          select(is_empty, 0.0, mean(i) - select(given == 0, 0.0, given * exp(whole - own)));
      if (sinks)
        sink_terms(batch, top + i, head) = select(is_empty, 0.0, -mean(i) * sigmoid(sink - own));
    }
  }
  return kernel.finish();
}

}  // namespace

Tensor declare_facts(KernelBuilder& kernel, const std::string& name,
                     const std::vector<Expr>& like) {
  return kernel.input(
      name, f32, {like[0], like[2], like[1]},
      {kernel.dynamic(name + "_by_batch", i64), kernel.dynamic(name + "_by_head", i64), 1});
}

Incoming::Incoming(Call& call, const TensorView& q, int value_dim, const TensorView& given_d_out,
                   const TensorView& out, const TensorView& lse, const MaybeTensor& d_lse) {
  const auto like_result = [&](const char* name, const TensorView& given,
                               std::span<const Type> types) {
    call.expect_shape(name, given, with_columns(q, value_dim), "like the result");
    return as_heads(call, name, given, types);
  };
  const auto like_lse = [&](const char* name, const TensorView& given) {
    call.expect_shape(name, given, rows_of(q), "one for each query and head");
    return dense_tensor(call.dense(call.matrix(name, given, std::array{f32})).data, f32, q.device,
                        {out_.shape[0], out_.shape[1], out_.shape[2]});
  };
  d_out = like_result("d_out", given_d_out, std::array{q.type});
  out_ = like_result("out", out, kFloats);
  lse_ = like_lse("lse", lse);
  if (d_lse) d_lse_ = like_lse("d_lse", *d_lse);
}

std::pair<Strided, Strided> Incoming::facts(Call& call, const Strided& sinks,
                                            const Array& d_sinks) const {
  const int64_t batch = out_.shape[0];
  const int64_t length = out_.shape[1];
  const int64_t heads = out_.shape[2];
  const auto make = [&] {
    const int64_t padded = round_up(length, 4);  // For TMA.
    Strided made = dense_tensor(call.workspace(f32, batch * heads, padded).data, f32, out_.device,
                                {batch, heads, padded});
    made.shape[2] = length;
    return made;
  };
  const Strided divisors = make();
  const Strided means = make();
  const bool has_sinks = !sinks.is_absent();
  const Strided terms = has_sinks ? call.workspace(f32, batch * length, heads) : Strided();
  call.launch(
      RowFactsRecipe{d_out.type, out_.type, static_cast<int>(out_.shape[3]), sinks.maybe_type(),
                     !d_lse_.is_absent()},
      {d_out, out_, lse_, d_lse_, sinks, divisors, means,
       has_sinks ? dense_tensor(terms.data, f32, out_.device, {batch, length, heads}) : Strided()});
  if (has_sinks) call.launch(SumRowsRecipe(), {terms, as_matrix(d_sinks).flat()});
  return {divisors, means};
}

}  // namespace tilewright::ops
