// Every operator, for the callers that know them only by name.
#pragma once

#include <variant>

#include "ops/reference.h"
#include "tilewright/ops.h"

namespace tilewright::ops {

struct Operator {
  struct Parameter {
    enum Kind : uint8_t { Tensor, UpdatedTensor, Integer, Real, Flag, Word, ElementType };

    std::string_view name;
    Kind kind;
    bool is_optional = false;
  };
  /// What a parameter is given: nothing, or the alternative of its kind.
  template <class Tensor, class Word = std::string_view>
  using ValueWith = std::variant<std::monostate, Tensor, int64_t, double, bool, Word, Type>;
  using Value = ValueWith<TensorView>;
  using Values = std::span<const Value>;
  using Known = std::span<const ValueWith<Matrix>>;

  std::string_view name;
  std::vector<Parameter> parameters;
  int results;
  /// The results go to the caller, which there must be.
  void (*run)(Values values, const LaunchOptions& launch, const Loc& loc);
  Reference (*reference)(Known values);
  /// Calls that models make, each as the `args` of a case in a test list.
  std::vector<std::string> (*typical)();
};

const std::vector<Operator>& operators();

}  // namespace tilewright::ops
