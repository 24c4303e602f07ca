// One comparison of the compiler with the evaluator.
#pragma once

#include "sample.h"

namespace tilewright::fuzz {

struct Verdict {
  enum Kind : uint8_t {
    Right,
    Compiled,  ///< For a GPU, on a machine that has none.
    Skipped,   ///< Its result is unspecified, or it needs more shared memory than there is.
    Wrong,
    Refused,  ///< By the compiler, or by the check of the arguments.
    Faulted,  ///< While it ran.
    Bug,      ///< Any other error.
  };

  Kind kind;
  std::string detail;

  bool failed() const { return kind >= Wrong; }
};

/// The sample's tensors as they must be after a call. Nothing if the language leaves that open.
std::optional<std::vector<Memory>> expected_results(const Sample& sample);

Verdict judge(const Sample& sample, const std::vector<Memory>& expected, const std::string& target);

/// Leaves out steps of the seed's program for as long as it still fails in the same way.
Sample reduce(uint64_t seed, const std::string& target, Verdict& verdict);

}  // namespace tilewright::fuzz
