// The ways in which the operators' kernels declare their tensors.
#pragma once

#include <functional>

#include "tilewright/expert.h"

namespace tilewright::ops {

/// As `let`, but the compiler never puts the formula in the name's place, or reasons about it.
inline Expr computed_once(const std::string& name, const Expr& value) {
  return let(name, var(name, value.type(), value));
}

/// A matrix whose rows may lie any distance apart.
inline Tensor declare_rows(KernelBuilder& kernel, const std::string& name, Type type,
                           const Expr& rows, const Expr& columns) {
  return kernel.input(name, type, {rows, columns}, {kernel.dynamic(name + "_stride", i64), 1});
}

/// Opens a grid whose blocks get ready while the previous launch ends, and then do `action`.
inline void launch_dependent(const Expr& blocks, int threads,
                             const std::function<void(const Expr& block)>& action) {
  for (const Expr& block : grid({blocks}, {.threads = threads})) {
    allow_next_launch();
    wait_for_previous_launch();
    action(block);
  }
}

/// A vector that is absent from the call if it has no type.
class MaybeVector {
 public:
  MaybeVector(KernelBuilder& kernel, std::string name, std::optional<Type> type, const Expr& length)
      : tensor_(kernel.input(std::move(name), type.value_or(f32), {length})),
        is_present_(type.has_value()) {}

  bool is_present() const { return is_present_; }
  const Tensor& tensor() const { return tensor_; }
  Expr value_or(const Expr& index, double otherwise) const {
    return is_present_ ? cast(f32, tensor_(index)) : otherwise;
  }

 private:
  Tensor tensor_;
  bool is_present_;
};

/// The rows of a matrix that are worked on: all, or only as many as a tensor of one `i32` says.
class LiveRows {
 public:
  using Blocks = std::function<Expr(const Expr& rows)>;
  using Action = std::function<void(const Expr& block, const Expr& rows)>;

  LiveRows(KernelBuilder& kernel, const Expr& all, bool are_counted)
      : all_(all), count_(kernel.input("live_rows", i32, {1})), are_counted_(are_counted) {}

  /// A dependent launch, which does `action` for each block that those rows come to.
  void launch(int threads, const Blocks& blocks, const Action& action) const {
    constexpr int kMostBlocks = 4096;  // Few rows may be live, and even an idle block takes time.
    const Expr started = are_counted_ ? min(blocks(all_), kMostBlocks) : blocks(all_);
    launch_dependent(started, threads, [&](const Expr& first) {
      if (!are_counted_) return action(first, all_);
      const Expr rows = let("live", clamp(count_(0), 0, all_));
      for (const Expr& block : serial(first, blocks(rows), kMostBlocks)) action(block, rows);
    });
  }

 private:
  Expr all_;
  Tensor count_;
  bool are_counted_;
};

/// A matrix of scales. A call gives its `flat` memory and its two strides, so that one kernel
/// serves every layout.
class Scales {
 public:
  Scales(KernelBuilder& kernel, const std::string& name, Type type)
      : memory_(kernel.input(name, type, {kernel.dynamic(name + "_span")})),
        by_row_(kernel.scalar(name + "_by_row", i32)),
        by_group_(kernel.scalar(name + "_by_group", i32)) {}

  const Tensor& memory() const { return memory_; }
  Expr position(const Expr& row, const Expr& group) const {
    return row * by_row_ + group * by_group_;
  }
  /// Promises that both are within bounds.
  Element operator()(const Expr& row, const Expr& group) const {
    const Expr at = computed_once("at", position(row, group));
    assume(at >= 0 && at < memory_.shape()[0]);
    return memory_(at);
  }

 private:
  Tensor memory_;
  Expr by_row_, by_group_;
};

}  // namespace tilewright::ops
