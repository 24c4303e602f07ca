// A matrix of indices or page numbers, as a kernel takes it.
#pragma once

#include "tilewright/language.h"

namespace tilewright::ops {

/// A call gives its dense memory `flat`, and then its columns. As a matrix, it would take another
/// variant of the kernel whenever its rows did not start on 16 bytes.
class IndexTable {
 public:
  IndexTable(KernelBuilder& kernel, const std::string& name)
      : memory_(kernel.input(name, i32, {kernel.dynamic(name + "_count", i64)})),
        columns_(kernel.scalar(name + "_columns", i32)) {}

  const Expr& columns() const { return columns_; }
  Expr operator()(const Expr& row, const Expr& column) const {
    return memory_(cast(i64, row) * columns_ + column);
  }

 private:
  Tensor memory_;
  Expr columns_;
};

}  // namespace tilewright::ops
