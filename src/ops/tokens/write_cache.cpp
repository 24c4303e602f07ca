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
    const Tensor x = declare_rows(kernel, "x", from, count, columns);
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

bool share_memory(const Strided& a, const Strided& b) {
  const auto start = [](const Strided& x) { return reinterpret_cast<uintptr_t>(x.data); };
  const auto end = [&](const Strided& x) { return start(x) + x.flat().shape[0] * x.type.bytes(); };
  return start(a) < end(b) && start(b) < end(a);
}

/// With a row for each slot, and apart from the cache.
Strided by_slot(Call& call, const TensorView& x, int64_t slots, const Strided& cache) {
  const Strided given = by_token(call, "x", x, slots);
  const Strided rows{
      given.data,           given.type, given.device, 2, {slots, given.shape[1] * given.shape[2]},
      {given.strides[0], 1}};
  const bool has_gaps = given.shape[1] > 1 && given.strides[1] != given.shape[2];
  if (!has_gaps && !share_memory(given, cache)) return rows;
  const Strided copy = call.workspace(x.type, slots, rows.columns());
  call.gather(given, copy);
  return copy;
}

}  // namespace

void write_cache(const TensorView& cache, const TensorView& slots, const TensorView& x,
                 const LaunchOptions& launch, const Loc& loc) {
  Call call("write_cache", cache, launch, loc);
  call.expect_usable("cache", cache, kFloats);
  const Strided numbers = as_indices(call, "slots", slots);
  call.expect_usable("x", x, kFloats);
  if (x.shape.size() <= slots.shape.size() ||
      x.shape.size() - slots.shape.size() >= cache.shape.size())
    call.refuse("`x` must have a row for each of the `slots`, shaped like the end of `cache`");
  const std::span row = cache.shape.last(x.shape.size() - slots.shape.size());
  Shape expected(slots.shape.begin(), slots.shape.end());
  expected.insert(expected.end(), row.begin(), row.end());
  call.expect_shape("x", x, expected, "a row of `cache` for each of the `slots`");
  const int64_t columns = elements_in(row);
  if (columns > kLongestSide) call.refuse("the rows of `cache` are too long");
  if (elements_in(x.shape) == 0 || elements_in(cache.shape) == 0) return;

  const std::optional<Strided> whole = join_rows(cache);
  if (!whole || whole->rank != 2 || !whole->is_dense()) call.refuse("`cache` must be contiguous");
  const Strided rows = by_slot(call, x, elements_in(slots.shape), *whole);
  call.launch(
      WriteRecipe{x.type, cache.type, columns},
      {shaped(*whole, {elements_in(cache.shape) / columns, columns}), numbers.flat(), rows});
}

}  // namespace tilewright::ops
