// Every operator, for the callers that know them only by name.
#pragma once

#include <variant>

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
  using Value =
      std::variant<std::monostate, TensorView, int64_t, double, bool, std::string_view, Type>;
  using Values = std::span<const Value>;

  std::string_view name;
  std::vector<Parameter> parameters;
  int results;
  /// The results go to the caller, which there must be.
  void (*run)(Values values, const LaunchOptions& launch, const Loc& loc);
};

const std::vector<Operator>& operators();

}  // namespace tilewright::ops
