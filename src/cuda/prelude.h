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
  Prelude(Gpu gpu, std::string foreign_source)
      : gpu_(gpu), foreign_source_(std::move(foreign_source)) {}

  /// Each gives the qualified name.
  std::string use(std::string_view name);
  /// `float_accumulator` says whether the registers are declared as floats or as words.
  std::string mma(const MatrixForm& form, bool float_accumulator);
  std::string wgmma(const MatrixForm& form, bool float_accumulator, bool a_in_registers);

  /// What foreign code calls a type that our own holds as bits; empty for the others.
  std::string foreign_type(Type type);

  std::string text() const;

 private:
  std::string define(const std::string& name, const std::string& text);

  std::string foreign_text() const;

  Gpu gpu_;
  std::string foreign_source_;
  std::string foreign_types_;  ///< The names of those that calls pass.
  std::vector<std::string> names_;
  std::string text_;
};

}  // namespace tilewright
