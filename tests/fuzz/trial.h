// One comparison of the compiler with the evaluator.
#pragma once

#include <bitset>

#include "sample.h"
#include "support/function_ref.h"

namespace tilewright::fuzz {

using Forms = std::bitset<kForms>;

struct Verdict {
  enum Kind : uint8_t {
    Right,
    Compiled,  ///< For a GPU, on a machine that has none.
    TooLarge,  ///< It needs more shared memory than there is.
    Wrong,
    Refused,  ///< By the compiler, or by the check of the arguments.
    Faulted,  ///< While it ran.
    Bug,      ///< Any other error.
  };

  Kind kind;
  std::string detail;
  Forms forms;  ///< That lowering chose.

  bool failed() const { return kind >= Wrong; }
  std::string_view name() const;
};

/// Is told what a trial is about to do: `compiling`, `waiting for the GPU` or `running`.
using Announce = FunctionRef<void(std::string_view stage)>;

/// The sample's tensors as they must be after a call. Nothing if the language leaves that open.
std::optional<std::vector<Memory>> expected_results(const Sample& sample);

Verdict judge(const Sample& sample, const std::vector<Memory>& expected, const std::string& target,
              Announce announce);

/// Leaves out steps of the seed's program for as long as it still fails in the same way.
Sample reduce(uint64_t seed, const std::string& target, Verdict& verdict, Announce announce);

}  // namespace tilewright::fuzz
