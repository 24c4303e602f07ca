#include "ops/gguf/lookup.h"

#include <cmath>

#include "ops/parameters.h"
#include "ops/tensors.h"

namespace tilewright::ops {
namespace {

struct LookupRecipe {
  const BlockFormat* format;
  Type out;

  Kernel build() const {
    KernelBuilder kernel("embedding_of_blocks");
    const Expr count = kernel.dynamic("count");
    const Tensor tokens = kernel.input("tokens", i32, {count});
    const Expr rows = kernel.scalar("rows", i32);
    const PanelOperands table(kernel, *format);
    const Tensor result = kernel.input("out", out, {count, table.blocks, format->values});
    launch_dependent(count, 64, [&](const Expr& i) {
      const Expr token = let("token", tokens(i));
      const Expr outer = format->has_outer_scale() ? Expr(table.outer(0)) : 1.0;
      const Expr factor = let("factor", select(token >= 0 && token < rows, outer, NAN));
      for (const Expr& block : parallel(table.blocks)) {
        const BlockBytes bytes = table.block(token / kPanelRows, block, token % kPanelRows);
        for (int first = 0; first < format->values; first += 4) {
          const Decoded four = format->decode(bytes, first);
          const Expr codes = let("codes", four.codes);
          const Expr scale = let("scale", four.scale);
          const Expr minimum = let("minimum", four.minimum.defined() ? four.minimum : 0.0);
          for (const Expr& k : unrolled(4)) {
            const Expr code = cast(i32, codes >> cast(u32, 8 * k) & 255) >> four.lift;
            result(i, block, first + k) =
                (cast(f32, code - format->zero) * scale - minimum) * factor;
          }
        }
      }
    });
    return kernel.finish();
  }
  bool operator==(const LookupRecipe&) const = default;
};

}  // namespace

void look_up_rows(Call& call, const Strided& numbers, const Panels& table, const Strided& out) {
  if (out.is_empty()) return;
  const int values = table.format->values;
  call.launch(LookupRecipe{table.format, out.type},
              {numbers, table.rows, table.words, table.spares, table.outer,
               shaped(out, {out.rows(), out.columns() / values, values})});
}

}  // namespace tilewright::ops
