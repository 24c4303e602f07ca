#include <cmath>

#include "ops/gguf/lookup.h"
#include "ops/parameters.h"
#include "ops/tensors.h"

namespace tilewright::ops {
namespace {

struct EmbeddingRecipe {
  static constexpr int kColumns = 1024;  ///< That a block copies.

  Type table, out;
  int64_t columns;

  Kernel build() const {
    KernelBuilder kernel("embedding");
    const Expr count = kernel.dynamic("count");
    const Tensor tokens = kernel.input("tokens", i32, {count});
    const Tensor rows = declare_rows(kernel, "table", table, kernel.dynamic("rows"), columns);
    const Tensor result = kernel.input("out", out, {count, columns});
    for (auto [i, piece] : grid({count, ceil_div(columns, kColumns)})) {
      allow_next_launch();
      wait_for_previous_launch();
      const Expr token = let("token", tokens(i));
      for (const Expr& j : parallel(kColumns)) {
        const Expr value = cast(f32, rows(token, piece * kColumns + j));
        result(i, piece * kColumns + j) = select(token >= 0 && token < rows.shape()[0], value, NAN);
      }
    }
    return kernel.finish();
  }
  bool operator==(const EmbeddingRecipe&) const = default;
};

}  // namespace

Array embedding(const TensorView& tokens, const Weight& table, const EmbeddingOptions& options,
                const LaunchOptions& launch, const Loc& loc) {
  Call call("embedding", tokens, launch, loc);
  const Strided numbers = as_indices(call, "tokens", tokens);
  const auto allocate = [&](Type usual, int64_t columns) {
    call.expect_type("out_dtype", options.out_dtype.value_or(usual), kFloats);
    Shape shape(tokens.shape.begin(), tokens.shape.end());
    shape.push_back(columns);
    return call.output(options.out_dtype.value_or(usual), shape);
  };
  if (const BlockFormat* format = block_format(call, table.format)) {
    const Panels panels = read_panels(call, *format, table);
    Array out = allocate(f32, panels.columns);
    look_up_rows(call, numbers.flat(), panels, as_matrix(out));
    return out;
  }
  if (table.scales) call.refuse("`table` must be floats, or prepared in a format of GGUF");
  expect_rank(call, "table", table.values, 2, "tokens x columns");
  const Strided rows = call.rows("table", table.values, kFloats);
  call.expect_within("table.shape[1]", rows.columns(), 0,
                     int64_t{UINT16_MAX} * EmbeddingRecipe::kColumns);
  Array out = allocate(rows.type, rows.columns());
  if (!as_matrix(out).is_empty())
    call.launch(EmbeddingRecipe{rows.type, out.type, rows.columns()},
                {numbers.flat(), rows, as_matrix(out)});
  return out;
}

}  // namespace tilewright::ops
