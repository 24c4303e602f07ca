#include <algorithm>

#include "ops/call.h"
#include "ops/norm/kernels.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

/// For the backward pass. The more there are, the more partial sums must be added up.
constexpr int kThreadsPerProcessor = 512;

Array forward(Call call, bool is_centred, const TensorView& x, const MaybeTensor& weight,
              const MaybeTensor& bias, double eps) {
  const Strided rows = call.rows("x", x, kFloats);
  const Strided w = call.vector("weight", weight, rows.columns());
  const Strided b = call.vector("bias", bias, rows.columns());
  call.expect_not_negative("eps", eps);
  Array y = call.output(x.type, with_columns(x, rows.columns()));
  if (rows.is_empty()) return y;
  call.launch(NormRecipe{{is_centred, x.type, rows.columns(), w.maybe_type()}, b.maybe_type()},
              {rows, w, b, eps, as_matrix(y)});
  return y;
}

NormGradients backward(Call call, bool is_centred, const TensorView& dy, const TensorView& x,
                       const MaybeTensor& weight, double eps) {
  const Strided rows = call.rows("x", x, kFloats);
  const int64_t columns = rows.columns();
  call.expect_shape("dy", dy, with_columns(x, columns), "like `x`");
  const Strided gradient = call.rows("dy", dy, std::array{x.type});
  const Strided w = call.vector("weight", weight, columns);
  call.expect_not_negative("eps", eps);
  NormGradients result{call.output(x.type, with_columns(x, columns)), call.output(f32, {columns})};
  if (is_centred) result.bias = call.output(f32, {columns});
  if (rows.is_empty()) {
    call.clear(as_matrix(result.weight));
    if (is_centred) call.clear(as_matrix(result.bias));
    return result;
  }

  const NormBackwardRecipe recipe{{is_centred, x.type, columns, w.maybe_type()}};
  const Rows work = recipe.rows();
  const int64_t blocks = std::min<int64_t>(
      pieces(rows.rows(), work.height()),
      int64_t{call.machine().processors} * (kThreadsPerProcessor / work.threads()));
  const Strided dw = call.workspace(f32, blocks * work.height(), columns);
  const Strided db = is_centred ? call.workspace(f32, dw.rows(), columns) : Strided();
  call.launch(recipe, {gradient, rows, w, eps, as_matrix(result.x), dw, db});
  call.launch(SumRowsRecipe(), {dw, as_matrix(result.weight).flat()});
  if (is_centred) call.launch(SumRowsRecipe(), {db, as_matrix(result.bias).flat()});
  return result;
}

}  // namespace

Array rms_norm(const TensorView& x, const MaybeTensor& weight, const NormOptions& options,
               const LaunchOptions& launch, const Loc& loc) {
  return forward({"rms_norm", x, launch, loc}, false, x, weight, {}, options.eps);
}

Array layer_norm(const TensorView& x, const MaybeTensor& weight, const MaybeTensor& bias,
                 const LayerNormOptions& options, const LaunchOptions& launch, const Loc& loc) {
  return forward({"layer_norm", x, launch, loc}, true, x, weight, bias, options.eps);
}

NormGradients rms_norm_backward(const TensorView& dy, const TensorView& x,
                                const MaybeTensor& weight, const NormOptions& options,
                                const LaunchOptions& launch, const Loc& loc) {
  return backward({"rms_norm_backward", x, launch, loc}, false, dy, x, weight, options.eps);
}

NormGradients layer_norm_backward(const TensorView& dy, const TensorView& x,
                                  const MaybeTensor& weight, const LayerNormOptions& options,
                                  const LaunchOptions& launch, const Loc& loc) {
  return backward({"layer_norm_backward", x, launch, loc}, true, dy, x, weight, options.eps);
}

}  // namespace tilewright::ops
