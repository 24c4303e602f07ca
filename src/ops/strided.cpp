#include "ops/strided.h"

#include <algorithm>

namespace tilewright::ops {

Strided Strided::transposed() const {
  return {data, type, device, 2, {shape[1], shape[0]}, {strides[1], strides[0]}};
}

Strided Strided::as(Type other) const {
  const auto scaled = [&](int64_t count) { return count * type.bytes() / other.bytes(); };
  return {data, other, device, 2, {rows(), scaled(columns())}, {scaled(strides[0]), 1}};
}

Strided Strided::some_rows(int64_t first, int64_t count) const {
  if (is_absent()) return *this;
  void* start = static_cast<char*>(data) + first * strides[0] * type.bytes();
  return {start, type, device, 2, {count, columns()}, strides};
}

Strided Strided::flat() const {
  if (is_absent()) return *this;
  const int64_t span = (rows() - 1) * strides[0] + (columns() - 1) * strides[1] + 1;
  return {data, type, device, 1, {is_empty() ? 0 : span}, {1}};
}

Strided dense_matrix(void* data, Type type, DeviceId device, int64_t rows, int64_t columns) {
  return {data, type, device, 2, {rows, columns}, {columns, 1}};
}

std::optional<Strided> join_rows(const TensorView& tensor) {
  const int64_t columns = tensor.shape.back();
  int64_t rows = 1;
  for (const int64_t extent : tensor.shape.first(tensor.shape.size() - 1)) rows *= extent;
  Strided joined = dense_matrix(tensor.data, tensor.type, tensor.device, rows, columns);
  if (tensor.strides == nullptr || joined.is_empty()) return joined;

  size_t count = 0;
  for (size_t d = 0; d + 1 < tensor.shape.size(); ++d) {
    if (tensor.shape[d] == 1) continue;
    if (count > 0 && joined.strides[count - 1] == tensor.shape[d] * tensor.strides[d]) {
      joined.shape[count - 1] *= tensor.shape[d];
    } else if (count + 1 < Strided::kMostDimensions) {
      joined.shape[count++] = tensor.shape[d];
    } else {
      return std::nullopt;
    }
    joined.strides[count - 1] = tensor.strides[d];
  }
  joined.rank = std::max<size_t>(count, 1) + 1;
  joined.shape[joined.rank - 1] = columns;
  joined.strides[joined.rank - 1] = columns == 1 ? 1 : tensor.strides[tensor.shape.size() - 1];
  return joined;
}

bool may_overlap(const Strided& tensor) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t d = 0; d < tensor.rank; ++d) axes.emplace_back(tensor.strides[d], tensor.shape[d]);
  std::ranges::sort(axes);
  int64_t span = 1;
  for (const auto& [stride, extent] : axes) {
    if (extent > 1 && stride < span) return true;
    span += (extent - 1) * stride;
  }
  return false;
}

}  // namespace tilewright::ops
