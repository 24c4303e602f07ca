#include "ops/norm/kernels.h"

#include "ops/parameters.h"
#include "tilewright/expert.h"

namespace tilewright::ops {
namespace {

/// A block's rows before the weight and the bias.
struct Normalised {
  Rows::Value value;
  Tile factor;  ///< By which each row was multiplied.
};

Normalised normalise(const Rows& rows, bool is_centred, Rows::Value x, const Expr& eps) {
  if (is_centred) {
    x = [x, mean = rows.mean("mean", x)](const Expr& i, const Expr& j) {
      return x(i, j) - mean(i);
    };
  }
  const Tile factor =
      rows.mean("factor", [&](const Expr& i, const Expr& j) { return x(i, j) * x(i, j); });
  for (const Expr& i : parallel(rows.height())) factor(i) = rsqrt(factor(i) + eps);
  return {[x, factor](const Expr& i, const Expr& j) { return x(i, j) * factor(i); }, factor};
}

}  // namespace

Kernel NormRecipe::build() const {
  KernelBuilder kernel(norm.is_centred ? "layer_norm" : "rms_norm");
  const Expr count = kernel.dynamic("rows");
  const Tensor x = declare_rows(kernel, "x", norm.input, count, norm.columns);
  const MaybeVector w(kernel, "weight", norm.weight, norm.columns);
  const MaybeVector b(kernel, "bias", bias, norm.columns);
  const Expr eps = kernel.scalar("eps", f32);
  const Tensor y = kernel.input("y", norm.input, {count, norm.columns});
  const Rows rows = Rows::fitting(norm.columns, 32);

  for (const Expr& block : grid({ceil_div(count, rows.height())}, {.threads = rows.threads()})) {
    const Expr top = block * rows.height();
    allow_next_launch();
    wait_for_previous_launch();
    const Rows::Value held =
        rows.in_registers("held", [&](const Expr& i, const Expr& j) { return x(top + i, j); });
    const Rows::Value n = normalise(rows, norm.is_centred, held, eps).value;
    const Rows::Value result = rows.in_registers("result", [&](const Expr& i, const Expr& j) {
      const Expr scaled = n(i, j) * w.value_or(j, 1);
      return b.is_present() ? scaled + b.value_or(j, 0) : scaled;
    });
    rows.for_each([&](const Expr& i, const Expr& j) { y(top + i, j) = result(i, j); });
  }
  return kernel.finish();
}

Rows NormBackwardRecipe::rows() const { return Rows::fitting(norm.columns, 16); }

Kernel NormBackwardRecipe::build() const {
  KernelBuilder kernel(norm.is_centred ? "layer_norm_backward" : "rms_norm_backward");
  const Expr count = kernel.dynamic("rows");
  const Expr partial_rows = kernel.dynamic("partial_rows");
  const Tensor dy = declare_rows(kernel, "dy", norm.input, count, norm.columns);
  const Tensor x = declare_rows(kernel, "x", norm.input, count, norm.columns);
  const MaybeVector w(kernel, "weight", norm.weight, norm.columns);
  const Expr eps = kernel.scalar("eps", f32);
  const Tensor dx = kernel.input("dx", norm.input, {count, norm.columns});
  const Tensor all_dw = kernel.input("dw", f32, {partial_rows, norm.columns});
  const Tensor all_db = kernel.input("db", f32, {partial_rows, norm.columns});
  const Rows work = rows();

  for (const Expr& block : grid({partial_rows / work.height()}, {.threads = work.threads()})) {
    const Expr first = block * work.height();
    const PartialSums dw(work, all_dw, first);
    std::optional<PartialSums> db;
    if (norm.is_centred) db.emplace(work, all_db, first);
    const Rows::Value weight =
        work.in_registers("weights", [&](const Expr&, const Expr& j) { return w.value_or(j, 1); });

    for (const Expr& trip : pipelined(ceil_div(count - first, partial_rows), {.stages = 2})) {
      const Expr top = trip * partial_rows + first;
      const Rows::Value held =
          work.in_shared("x_rows", [&](const Expr& i, const Expr& j) { return x(top + i, j); });
      const Rows::Value g =
          work.in_shared("dy_rows", [&](const Expr& i, const Expr& j) { return dy(top + i, j); });
      const Rows::Value u = [&](const Expr& i, const Expr& j) { return g(i, j) * weight(i, j); };
      const Normalised n = normalise(work, norm.is_centred, work.in_registers("held", held), eps);
      const Tile along =
          work.mean("along", [&](const Expr& i, const Expr& j) { return u(i, j) * n.value(i, j); });
      const std::optional<Tile> shift = db ? std::optional(work.mean("shift", u)) : std::nullopt;
      work.for_each([&](const Expr& i, const Expr& j) {
        for (Taken _ : when(top + i < count)) {
          const Expr across = u(i, j) - n.value(i, j) * along(i);
          dx(top + i, j) = n.factor(i) * (shift ? across - (*shift)(i) : across);
          dw(i, j) += g(i, j) * n.value(i, j);
          if (db) (*db)(i, j) += g(i, j);
        }
      });
    }
    dw.write();
    if (db) db->write();
  }
  return kernel.finish();
}

Kernel SumRowsRecipe::build() const {
  constexpr int kRows = 64;
  constexpr int kColumns = 32;
  KernelBuilder kernel("sum_rows");
  const Expr rows = kernel.dynamic("rows");
  const Expr columns = kernel.dynamic("columns");
  const Tensor parts = kernel.input("parts", f32, {rows, columns});
  const Tensor sum = kernel.input("sum", f32, {columns});

  for (const Expr& block : grid({ceil_div(columns, kColumns)}, {.threads = 256})) {
    const Tile partial = fragment("partial", f32, {kRows, kColumns});
    const Tile total = fragment("total", f32, {kColumns});
    clear(partial);
    for (const Expr& top : serial(0, rows, kRows)) {
      for (auto [i, j] : parallel(kRows, kColumns))
        partial(i, j) += parts(top + i, block * kColumns + j);
    }
    reduce_sum(partial, total, {.axis = 0});
    copy(total, sum.at(block * kColumns));
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
