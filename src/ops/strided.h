// Tensors as the operators' kernels take them.
#pragma once

#include <array>

#include "tilewright/launch.h"

namespace tilewright::ops {

/// A view that holds its own extents. With no dimensions, it stands for an absent tensor.
struct Strided {
  static constexpr size_t kMostDimensions = 4;

  void* data = nullptr;
  Type type;
  DeviceId device;
  size_t rank = 0;
  std::array<int64_t, kMostDimensions> shape{}, strides{};

  bool is_absent() const { return rank == 0; }
  std::optional<Type> maybe_type() const {
    return is_absent() ? std::nullopt : std::optional(type);
  }
  TensorView view() const { return {data, type, {shape.data(), rank}, strides.data(), device}; }

  // Of a matrix.
  int64_t rows() const { return shape[0]; }
  int64_t columns() const { return shape[1]; }
  bool is_empty() const { return rows() == 0 || columns() == 0; }
  bool is_dense() const { return strides[1] == 1 && strides[0] == columns(); }
  Strided transposed() const;
  /// The same memory as elements of another width. Neighbours in a row must be adjacent.
  Strided as(Type other) const;
  /// Of whole bytes. An absent one stays so.
  Strided some_rows(int64_t first, int64_t count) const;
  /// All the memory from its first element to its last, as one dimension.
  Strided flat() const;
};

Strided dense_matrix(void* data, Type type, DeviceId device, int64_t rows, int64_t columns);

/// Keeps the last dimension, and joins the others as far as their strides allow, to at least one.
/// Gives nothing if too many remain.
std::optional<Strided> join_rows(const TensorView& tensor);

/// Whether its strides fail to show that each element has memory of its own.
bool may_overlap(const Strided& tensor);

}  // namespace tilewright::ops
