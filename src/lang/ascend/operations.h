// The tile operations of the Ascend dialect. They are collective, and work in any launch.
#pragma once

#include <variant>

#include "lang/ascend/rounding.h"
#include "lang/builder.h"

namespace tilewright::ascend {

/// A tile, whose extents of 1 are broadcast; or a scalar.
using Input = std::variant<Operand, Expr>;
/// Extents from the operands' corners, for their last dimensions. Empty if the operands tell.
using Size = std::vector<Expr>;

/// Those that `apply` knows, with how many inputs each takes.
std::vector<std::pair<std::string_view, size_t>> function_names();
/// `out = function(inputs...)`, element by element.
void apply(Builder& builder, std::string_view function, const std::vector<Input>& inputs,
           const Operand& out, const Loc& loc);
void cast(Builder& builder, const Operand& from, const Operand& to, const Size& size,
          Rounding rounding, const Loc& loc);
void arange(Builder& builder, const Operand& out, const std::vector<Expr>& strides,
            const Expr& offset, const Loc& loc);

enum class Transfer : uint8_t { Store, StoreAfterRelu, AddAtomically };
void copy(Builder& builder, const Operand& from, const Operand& to, const Size& size,
          Transfer transfer, const Loc& loc);
/// Copies the elements in row-major order.
void reshape(Builder& builder, const Operand& from, const Operand& to, const Loc& loc);

/// With no `kind`, it multiplies.
void reduce(Builder& builder, std::optional<Reduction> kind, const Operand& source,
            const Operand& result, const std::vector<int>& dimensions, const Size& size, bool clear,
            const Loc& loc);
/// `size` is M, K and N.
void gemm(Builder& builder, const Operand& a, const Operand& b, const Operand& c, const Size& size,
          const GemmFlags& flags, const Loc& loc);

}  // namespace tilewright::ascend
