#include "ops/experts/permutation.h"

#include "ops/census.h"
#include "ops/parameters.h"
#include "support/check.h"

namespace tilewright::ops {
namespace {

constexpr int kThreads = 128;
constexpr int kBytesPerBlock = 16 * kThreads;
constexpr int kMostUnrolledSlots = 16;

/// The slots with no expert here are one more bucket, the last.
struct SortRecipe {
  Type index;

  Kernel build() const {
    KernelBuilder kernel("sort_slots");
    const Expr slots = kernel.dynamic("slots");
    const Expr count = kernel.dynamic("count");
    const Tensor experts = kernel.input("experts", index, {slots});
    const Expr first_expert = kernel.scalar("first_expert", i32);
    const Tensor places = kernel.input("places", i32, {slots});
    const Tensor counts = kernel.input("counts", i32, {count});
    const Tensor live_rows = kernel.input("live_rows", i32, {1});
    Census{.buckets = count + 1,
           .items = slots,
           .belongs =
               [&](const Expr& bucket, const Expr& slot) {
                 const Expr named = experts(slot);
                 return select(bucket < count, named == first_expert + bucket,
                               named < first_expert || named >= first_expert + count);
               },
           .visit =
               [&](const Expr& bucket, const Expr& slot, const Expr& belongs, const Expr& row) {
                 for (Taken _ : when(belongs)) places(slot) = select(bucket < count, row, -1);
               },
           .close =
               [&](const Expr& bucket, const Expr& first, const Expr& end) {
                 for (Taken _ : when(bucket < count)) counts(bucket) = end - first;
                 for (Taken _ : otherwise()) live_rows(0) = first;
               }}
        .launch(kernel);
    return kernel.finish();
  }
  bool operator==(const SortRecipe&) const = default;
};

/// Opens a grid in which a block has so many columns of one token.
void for_each_piece(const Expr& tokens, const Expr& columns, int width,
                    const std::function<void(const Expr& token, const Expr& left)>& action) {
  const Expr across = ceil_div(columns, width);
  launch_dependent(tokens * across, kThreads, [&](const Expr& block) {
    const Expr token = let("token", trunc_div(block, across));
    action(token, let("left", trunc_mod(block, across) * width));
  });
}

struct SpreadRecipe {
  Type bits;

  Kernel build() const {
    KernelBuilder kernel("spread_rows");
    const Expr tokens = kernel.dynamic("tokens");
    const Expr columns = kernel.dynamic("columns");
    const Expr k = kernel.dynamic("k");
    const Tensor x = declare_rows(kernel, "x", bits, tokens, columns);
    const Tensor places = kernel.input("places", i32, {tokens, k});
    const Tensor rows = kernel.input("rows", bits, {kernel.dynamic("count"), columns});
    const int width = kBytesPerBlock / bits.bytes();
    for_each_piece(tokens, columns, width, [&](const Expr& token, const Expr& left) {
      const Tile piece = fragment("piece", bits, {width});
      copy(x.at(token, left), piece);
      for (const Expr& slot : serial(k))
        copy(piece, rows.at(let("row", places(token, slot)), left));
    });
    return kernel.finish();
  }
  bool operator==(const SpreadRecipe&) const = default;
};

/// A place outside the rows reads zeros.
struct CombineRecipe {
  Type row, index;
  std::optional<Type> weight, add;
  int64_t k;

  Kernel build() const {
    KernelBuilder kernel("combine");
    const Expr tokens = kernel.dynamic("tokens");
    const Expr count = kernel.dynamic("count");
    const Expr columns = kernel.dynamic("columns");
    const Tensor rows = declare_rows(kernel, "rows", row, count, columns);
    const Tensor places = declare_rows(kernel, "places", index, tokens, k);
    const Tensor weights = declare_rows(kernel, "weights", weight.value_or(f32), tokens, k);
    const Tensor added = declare_rows(kernel, "add", add.value_or(f32), tokens, columns);
    const Tensor out = kernel.input("out", row, {tokens, columns});
    const int width = kBytesPerBlock / row.bytes();
    for_each_piece(tokens, columns, width, [&](const Expr& token, const Expr& left) {
      const Tile sum = fragment("sum", f32, {width});
      add ? copy(added.at(token, left), sum) : clear(sum);
      for (const Expr& slot : k <= kMostUnrolledSlots ? unrolled(k) : serial(k)) {
        const Expr named = let("named", places(token, slot));
        const Expr place = let("place", cast(i32, select(named >= 0 && named < count, named, -1)));
        const Expr factor =
            let("factor", weight ? select(place >= 0, cast(f32, weights(token, slot)), 0.0) : 1.0);
        for (const Expr& j : parallel(width))
          sum(j) = fma(cast(f32, rows(place, left + j)), factor, sum(j));
      }
      copy(sum, out.at(token, left));
    });
    return kernel.finish();
  }
  bool operator==(const CombineRecipe&) const = default;
};

}  // namespace

void Permutation::sort(Call& call, const Strided& experts, int64_t first_expert) const {
  if (experts.is_empty()) return call.clear(counts), call.clear(live_rows);
  call.launch(SortRecipe{experts.type}, {call.dense(experts).flat(), first_expert, places.flat(),
                                         counts.flat(), live_rows.flat()});
}

void Permutation::spread(Call& call, const Strided& x, const Strided& to) const {
  if (to.is_empty()) return;
  const Type bits{Type::UInt, static_cast<uint8_t>(x.type.total_bits())};
  call.launch(SpreadRecipe{bits}, {call.rows(x).as(bits), places, to.as(bits)});
}

Strided Permutation::spread(Call& call, const Strided& x) const {
  if (x.is_absent()) return x;
  // Columns that are all one and the same stay so.
  Strided distinct = x;
  if (x.strides[1] == 0)
    distinct.shape[1] = std::min<int64_t>(x.columns(), 1), distinct.strides[1] = 1;
  Strided rows = call.workspace(x.type, places.rows() * places.columns(), distinct.columns());
  spread(call, distinct, rows);
  if (x.strides[1] == 0) rows.shape[1] = x.columns(), rows.strides[1] = 0;
  return rows;
}

void Permutation::combine(Call& call, const Strided& rows, const Strided& weights,
                          const Strided& add, const Strided& to) const {
  if (to.is_empty()) return;
  call.launch(CombineRecipe{rows.type, places.type, weights.maybe_type(), add.maybe_type(),
                            places.columns()},
              {rows, places, weights, add, to});
}

Strided read_slots(Call& call, std::string_view name, const TensorView& slots,
                   const TensorView& x) {
  const Strided matrix = call.rows(name, slots, kIndices);
  call.expect_shape(name, slots, with_columns(x, matrix.columns()), "a row for each token");
  if (matrix.rows() * matrix.columns() > kLongestSide)
    call.refuse(format("`{}` has more than {} elements", name, kLongestSide));
  return matrix;
}

void check_expert_range(const Checker& call, int64_t first_expert, int64_t count) {
  constexpr int64_t kMostExperts = 1 << 16;
  call.expect_within("first_expert", first_expert, 0, kMostExperts);
  if (count < 1 || count > kMostExperts)
    call.refuse(format("there must be 1 to {} experts, but there are {}", kMostExperts, count));
}

Strided read_like(Call& call, std::string_view name, const MaybeTensor& tensor,
                  const Shape& shape) {
  if (!tensor) return {};
  call.expect_shape(name, *tensor, shape);
  return call.rows(name, *tensor, kFloats);
}

Permuted permute(const TensorView& x, const TensorView& experts, int64_t count,
                 int64_t first_expert, const LaunchOptions& launch, const Loc& loc) {
  Call call("permute", x, launch, loc);
  if (x.type.total_bits() < 8) call.refuse("give narrow codes as bytes");
  TensorView bits = x;
  bits.type = {Type::UInt, static_cast<uint8_t>(x.type.total_bits())};
  const Strided tokens = call.matrix("x", bits, std::array{bits.type});
  const Strided slots = read_slots(call, "experts", experts, x);
  check_expert_range(call, first_expert, count);

  Permuted result;
  const int pairs = x.type.bits == 4 ? 2 : 1;
  result.rows = call.output(pairs == 2 ? x.type.scalar() : x.type,
                            {slots.rows() * slots.columns(), tokens.columns() * pairs});
  result.counts = call.output(i32, {count});
  result.places = call.output(i32, with_columns(experts, slots.columns()));
  const Permutation order{as_matrix(result.places), as_matrix(result.counts),
                          call.workspace(i32, 1, 1)};
  order.sort(call, slots, first_expert);
  order.spread(call, tokens, as_matrix(result.rows));
  return result;
}

Array combine(const TensorView& rows, const TensorView& places, const MaybeTensor& weights,
              const MaybeTensor& add, const LaunchOptions& launch, const Loc& loc) {
  Call call("combine", rows, launch, loc);
  const Strided results = call.rows("rows", rows, kFloats);
  const Permutation order{call.rows("places", places, kIndices)};
  const Shape shape = with_columns(places, results.columns());
  const Strided factors =
      read_like(call, "weights", weights, with_columns(places, order.places.columns()));
  const Strided added = read_like(call, "add", add, shape);
  Array out = call.output(rows.type, shape);
  order.combine(call, results, factors, added, as_matrix(out));
  return out;
}

}  // namespace tilewright::ops
