#include <functional>
#include <numeric>

#include "ops/parameters.h"
#include "ops/tensors.h"

namespace tilewright::ops {
namespace {

struct WriteRecipe {
  Type from, to;
  int64_t columns;

  Kernel build() const {
    KernelBuilder kernel("write_cache");
    const Expr count = kernel.dynamic("count");
    const Tensor cache = kernel.input("cache", to, {kernel.dynamic("rows"), columns});
    const Tensor slots = kernel.input("slots", i32, {count});
    const Tensor x = kernel.input("x", from, {count, columns});
    launch_dependent(count, 128, [&](const Expr& i) {
      constexpr int64_t kAtOnce = 2048;
      const Expr slot = let("slot", slots(i));
      for (const Expr& first : serial(0, columns, kAtOnce)) {
        for (const Expr& j : parallel(std::min(columns, kAtOnce)))
          cache(slot, first + j) = x(i, first + j);
      }
    });
    return kernel.finish();
  }
  bool operator==(const WriteRecipe&) const = default;
};

int64_t elements_in(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

}  // namespace

void write_cache(const TensorView& cache, const TensorView& slots, const TensorView& x,
                 const LaunchOptions& launch, const Loc& loc) {
  Call call("write_cache", cache, launch, loc);
  call.expect_usable("cache", cache, kFloats);
  const Strided numbers = as_indices(call, "slots", slots);
  const Strided given = call.dense(call.matrix("x", x, kFloats));
  if (x.shape.size() <= slots.shape.size() ||
      x.shape.size() - slots.shape.size() >= cache.shape.size())
    call.refuse("`x` must have a row for each of the `slots`, shaped like the end of `cache`");
  const std::span row = cache.shape.last(x.shape.size() - slots.shape.size());
  Shape expected(slots.shape.begin(), slots.shape.end());
  expected.insert(expected.end(), row.begin(), row.end());
  call.expect_shape("x", x, expected, "a row of `cache` for each of the `slots`");
  const int64_t columns = elements_in(row);
  if (columns > kLongestSide) call.refuse("the rows of `cache` are too long");
  if (given.is_empty() || elements_in(cache.shape) == 0) return;

  const std::optional<Strided> whole = join_rows(cache);
  if (!whole || whole->rank != 2 || !whole->is_dense()) call.refuse("`cache` must be contiguous");
  call.launch(WriteRecipe{x.type, cache.type, columns},
              {shaped(*whole, {elements_in(cache.shape) / columns, columns}), numbers.flat(),
               shaped(given, {elements_in(slots.shape), columns})});
}

}  // namespace tilewright::ops
