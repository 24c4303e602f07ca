// Running a program on the simulator without touching the caller's tensors.
#pragma once

#include "gpu/lower.h"
#include "runtime/signature.h"
#include "sim/survey.h"

namespace tilewright {

class Rehearsal : Caller {
 public:
  /// Copies the arguments, from any device. If there are none, makes some up: tensors of zeros.
  Rehearsal(const Program& program, std::span<const Argument> arguments);

  /// For the variant that these arguments need.
  LowerOptions lower_options(Gpu gpu);
  /// Each run starts from the same values.
  void run(const Program& lowered, Gpu gpu, sim::Survey* survey = nullptr);

  /// The sizes and scalars that were made up.
  const std::vector<Binding>& guesses() const { return guesses_; }

 private:
  struct Tensor {
    Type type;
    std::vector<int64_t> shape, strides;
    int64_t start = 0;  ///< Of the first element, in `bytes`.
    size_t bytes = 0;
    std::vector<uint8_t> contents;  ///< Empty for zeros.
  };

  void make_up(const Program& program);
  static Tensor measure(Type type, std::vector<int64_t> shape, std::vector<int64_t> strides);
  Invocation bind(Arena& arena);
  uint8_t* zeros(size_t bytes);
  void* allocate(int parameter, Type type, std::span<const int64_t> shape) override;

  Signature signature_;
  std::vector<std::variant<Argument, Tensor>> arguments_;
  std::vector<Binding> guesses_;
  std::vector<Handle> memory_;  ///< Of the latest run.
};

}  // namespace tilewright
