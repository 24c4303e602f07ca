// Which keys count for a query, as a call gives that and as a kernel reads it.
#pragma once

#include "ops/call.h"

namespace tilewright::ops {

/// Two parameters of a kernel: the starts and the ends. One that has no type is absent.
class Bounds {
 public:
  struct Types {
    std::optional<Type> starts, ends;

    bool operator==(const Types&) const = default;
  };

  /// Checks them, for queries of this shape.
  struct Given {
    Given(Call& call, const KeyBounds& bounds, const Shape& queries);

    Types types() const { return {starts.maybe_type(), ends.maybe_type()}; }

    Strided starts, ends;
  };

  Bounds(KernelBuilder& kernel, const Types& types, const Expr& queries);

  /// Whatever the tensors hold, both are from 0 to `keys`.
  Expr start(const Expr& query, const Expr& keys) const;
  Expr end(const Expr& query, const Expr& keys) const;

 private:
  Types types_;
  Tensor starts_, ends_;
};

}  // namespace tilewright::ops
