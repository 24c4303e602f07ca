// Arguments that are more than matrices: heads, pages and indices.
#pragma once

#include "ops/call.h"

namespace tilewright::ops {

void expect_rank(const Call& call, std::string_view name, const TensorView& tensor, size_t rank,
                 std::string_view axes);

/// As batch x rows x heads x columns. Missing dimensions are the first, and have one element.
Strided as_heads(Call& call, std::string_view name, const TensorView& tensor,
                 std::span<const Type> types);
/// Floats that are not empty, as tokens x rows x columns, with neighbours in a row adjacent.
Strided by_token(Call& call, std::string_view name, const TensorView& tensor, int64_t tokens);
/// As a dense matrix of `i32`.
Strided as_indices(Call& call, std::string_view name, const TensorView& tensor);
Strided as_page_table(Call& call, const TensorView& table, int64_t sequences);
/// One `f32`, with any number of dimensions.
Strided as_single(Call& call, std::string_view name, const TensorView& tensor);

Strided dense_tensor(void* data, Type type, DeviceId device, const Shape& shape);
/// The memory of a dense `Array` or `Strided`, in another shape.
template <class Memory>
Strided shaped(const Memory& like, const Shape& shape) {
  return dense_tensor(like.data, like.type, like.device, shape);
}

/// Whether it has elements, and each of its rows starts on 16 bytes.
bool suits_tma(const Strided& tensor);

}  // namespace tilewright::ops
