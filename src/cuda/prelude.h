// The device functions that printed kernels call.
#pragma once

#include <string>
#include <vector>

#include "ir/intrinsic.h"
#include "target/gpu.h"

namespace tilewright {

/// Collects the definitions that a program needs, so that the CUDA compiler reads no others.
class Prelude {
 public:
  explicit Prelude(Gpu gpu) : gpu_(gpu) {}

  /// Each gives the qualified name.
  std::string use(std::string_view name);
  /// `float_accumulator` says whether the registers are declared as floats or as words.
  std::string mma(const MatrixForm& form, bool float_accumulator);
  std::string wgmma(const MatrixForm& form, bool float_accumulator, bool a_in_registers);

  std::string text() const;

 private:
  std::string define(const std::string& name, const std::string& text);

  Gpu gpu_;
  std::vector<std::string> names_;
  std::string text_;
};

}  // namespace tilewright
