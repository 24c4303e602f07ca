#include "ops/tensors.h"

#include <fmt/format.h>

#include "ops/parameters.h"
#include "support/check.h"

namespace tilewright::ops {
namespace {

/// Numbers that do not fit must stay out of range.
struct NarrowIndicesRecipe {
  static Kernel build() {
    constexpr int kThreads = 256;
    KernelBuilder kernel("narrow_indices");
    const Expr count = kernel.dynamic("count");
    const Tensor wide = kernel.input("wide", i64, {count});
    const Tensor narrow = kernel.input("narrow", i32, {count});
    launch_dependent(ceil_div(count, kThreads), kThreads, [&](const Expr& block) {
      for (const Expr& i : parallel(kThreads))
        narrow(block * kThreads + i) = clamp(wide(block * kThreads + i), -1, INT32_MAX);
    });
    return kernel.finish();
  }
  bool operator==(const NarrowIndicesRecipe&) const = default;
};

}  // namespace

void expect_rank(const Call& call, std::string_view name, const TensorView& tensor, size_t rank,
                 std::string_view axes) {
  if (tensor.shape.size() != rank)
    call.refuse(
        format("`{}` must be {}, but has shape ({})", name, axes, fmt::join(tensor.shape, ", ")));
}

Strided as_indices(Call& call, std::string_view name, const TensorView& tensor) {
  const Strided given = call.dense(call.matrix(name, tensor, kIndices));
  if (given.type == i32) return given;
  const Strided narrow = call.workspace(i32, given.rows(), given.columns());
  if (!given.is_empty()) call.launch(NarrowIndicesRecipe(), {given.flat(), narrow.flat()});
  return narrow;
}

Strided by_token(Call& call, std::string_view name, const TensorView& tensor, int64_t tokens) {
  const std::optional<Strided> joined = join_rows(tensor);
  if (joined && joined->rank == 3 && joined->shape[0] == tokens && joined->strides[2] == 1 &&
      !call.is_rehearsal())
    return *joined;
  const Strided rows = call.rows(name, tensor, kFloats);
  // A rehearsal's one token stands for many, which may have any strides.
  if (call.is_rehearsal())
    call.gather(rows, call.workspace(rows.type, rows.rows(), rows.columns()));
  const int64_t each = rows.rows() / tokens;
  return {rows.data,
          rows.type,
          rows.device,
          3,
          {tokens, each, rows.columns()},
          {each * rows.strides[0], rows.strides[0], 1}};
}

Strided as_page_table(Call& call, const TensorView& table, int64_t sequences) {
  expect_rank(call, "page_table", table, 2, "sequences x pages");
  call.expect_shape("page_table", table, {sequences, table.shape[1]}, "a row for each sequence");
  return as_indices(call, "page_table", table);
}

Strided dense_tensor(void* data, Type type, DeviceId device, const Shape& shape) {
  Strided dense{data, type, device, shape.size()};
  int64_t stride = 1;
  for (size_t d = shape.size(); d-- > 0; stride *= std::max<int64_t>(shape[d], 1))
    dense.shape.at(d) = shape[d], dense.strides.at(d) = stride;
  return dense;
}

Strided as_heads(Call& call, std::string_view name, const TensorView& tensor,
                 std::span<const Type> types) {
  call.expect_usable(name, tensor, types);
  Shape shape(tensor.shape.begin(), tensor.shape.end());
  const size_t added = 4 - shape.size();
  shape.insert(shape.begin(), added, 1);
  Strided heads = dense_tensor(tensor.data, tensor.type, tensor.device, shape);
  if (tensor.strides == nullptr || std::ranges::min(shape) == 0) return heads;
  if (tensor.strides[3 - added] != 1 && shape[3] > 1) {
    heads.data = call.dense(call.matrix(name, tensor, types)).data;
    return heads;
  }
  for (size_t d = added; d < 3; ++d) {
    if (shape[d] > 1) heads.strides.at(d) = tensor.strides[d - added];
  }
  return heads;
}

Strided as_single(Call& call, std::string_view name, const TensorView& tensor) {
  static constexpr std::array<int64_t, 1> kOne{1};
  if (std::ranges::any_of(tensor.shape, [](int64_t extent) { return extent != 1; }))
    call.expect_shape(name, tensor, {1}, "or be a scalar");
  return call
      .matrix(name, {tensor.data, tensor.type, kOne, nullptr, tensor.device}, std::array{f32})
      .flat();
}

bool suits_tma(const Strided& tensor) {
  const auto is_aligned = [&](int64_t count) {
    return count > 0 && count * tensor.type.bytes() % 16 == 0;
  };
  const TensorView view = tensor.view();
  return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && std::ranges::min(view.shape) > 0 &&
         std::all_of(view.strides, view.strides + tensor.rank - 1, is_aligned);
}

}  // namespace tilewright::ops
