// Kernels whose blocks stay and take rows in turn, so that weights and sums remain in registers.
#pragma once

#include "ops/call.h"
#include "ops/rows.h"

namespace tilewright::ops {

class Sweep {
 public:
  using Action = std::function<void(const Expr& top, const std::vector<Rows::Value>& loaded)>;

  explicit Sweep(int64_t width) : rows_(Rows::fitting(width, 16)) {}

  const Rows& rows() const { return rows_; }
  GridOptions options() const { return {.threads = rows_.threads(), .min_blocks = residents()}; }
  /// How many rows the blocks have between them, if `sharers` such sweeps share the device.
  int64_t stride(int64_t count, const Machine& machine, int sharers = 1) const;
  /// How many trips' rows of so many 16-bit tensors a block has room for; 0 if loading them ahead
  /// would be of no use.
  int stages(int tensors, const Machine& machine) const;

  /// Does `action` for a block's rows, from `first` on, and loads those of the tensors ahead. Of a
  /// tensor with three dimensions it takes `stream`.
  void run(const std::vector<Tensor>& tensors, const Expr& stream, const Expr& first,
           const Expr& stride, int stages, const Action& action) const;

 private:
  /// How many blocks share a multiprocessor.
  int residents() const { return 512 / rows_.threads(); }

  Rows rows_;
};

}  // namespace tilewright::ops
