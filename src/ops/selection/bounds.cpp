#include "ops/selection/bounds.h"

namespace tilewright::ops {
namespace {

Strided read_bound(Call& call, std::string_view name, const MaybeTensor& tensor,
                   const Shape& queries) {
  if (!tensor) return {};
  call.expect_shape(name, *tensor, queries, "one for each query");
  return call.dense(call.matrix(name, *tensor, kIndices)).flat();
}

}  // namespace

Bounds::Given::Given(Call& call, const KeyBounds& bounds, const Shape& queries)
    : starts(read_bound(call, "starts", bounds.starts, queries)),
      ends(read_bound(call, "ends", bounds.ends, queries)) {}

Bounds::Bounds(KernelBuilder& kernel, const Types& types, const Expr& queries)
    : types_(types),
      starts_(kernel.input("starts", types.starts.value_or(i32), {queries})),
      ends_(kernel.input("ends", types.ends.value_or(i32), {queries})) {}

Expr Bounds::start(const Expr& query, const Expr& keys) const {
  return types_.starts ? cast(i32, clamp(starts_(query), 0, keys)) : 0;
}

Expr Bounds::end(const Expr& query, const Expr& keys) const {
  return types_.ends ? cast(i32, clamp(ends_(query), 0, keys)) : keys;
}

}  // namespace tilewright::ops
