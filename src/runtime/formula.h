// Expressions that the host evaluates on every call: shapes, grids, guards.
#pragma once

#include <array>
#include <memory_resource>
#include <tuple>

#include "expr/node.h"

namespace tilewright {

/// Memory on the stack for the short lists of one call. Only unusually long ones reach the heap.
class Arena : public std::pmr::monotonic_buffer_resource {
 public:
  Arena() : monotonic_buffer_resource(&bytes_, sizeof bytes_) {}

 private:
  std::array<std::byte, 4096> bytes_;
};

/// The variables that a call gives values to, each with a slot: scalars and dynamic sizes.
class Symbols {
 public:
  /// The slot for the number of blocks that the device holds at once.
  static constexpr int kResident = 0;

  explicit Symbols(Loc program) : loc_(std::move(program)) {}

  /// Adds the variables of `e` that are new.
  void add(const Expr& e);
  /// Throws a `CompileError` if no argument can give `var` a value.
  int slot(const Expr& var) const;
  const Expr& operator[](int slot) const { return vars_[slot]; }
  size_t size() const { return vars_.size(); }
  const Loc& loc() const { return loc_; }

 private:
  Loc loc_;
  std::vector<Expr> vars_ = {make_var("resident")};
};

/// The symbols' values in one call. An integer is held as its value, and a float as its bits.
class SymbolValues {
 public:
  SymbolValues(const Symbols& symbols, std::pmr::memory_resource* memory)
      : symbols_(&symbols), values_(symbols.size(), memory) {}

  std::optional<int64_t>& operator[](int slot) { return values_[slot]; }
  bool has(int slot) const { return values_[slot].has_value(); }
  /// Throws an `ArgumentError` if the call has left it open.
  int64_t at(int slot) const {
    const std::optional<int64_t>& value = values_[slot];
    if (!value) fail_unbound(slot);
    return *value;
  }
  const Symbols& symbols() const { return *symbols_; }

 private:
  [[noreturn]] void fail_unbound(int slot) const;

  const Symbols* symbols_;
  std::pmr::vector<std::optional<int64_t>> values_;
};

/// An expression over symbols, flattened to plain data so that it is quick and can be kept on disk.
/// Arithmetic on `i32` is done in 64 bits, so a product of sizes does not overflow.
class Formula {
 public:
  Formula() = default;
  Formula(const Expr& e, const Symbols& symbols) { append(e, symbols); }

  int64_t operator()(const SymbolValues& values) const { return evaluate(nodes_.back(), values); }

  /// The slot, if the formula is one symbol and nothing else.
  std::optional<int> as_symbol() const {
    return nodes_.back().op == Op::Var ? std::optional<int>(nodes_.back().value) : std::nullopt;
  }
  /// Whether all its symbols have values.
  bool is_known(const SymbolValues& values) const;
  /// The slot of the one symbol that has no value yet, if the formula is linear in it.
  std::optional<int> linear_unknown(const SymbolValues& values) const;

  auto fields() { return std::tie(nodes_); }

 private:
  struct Node {
    Op op;
    Type type;
    bool is_plain;  ///< Arithmetic on `int64_t` is right for it.
    int arity;
    std::array<int, 3> args;
    int64_t value;  ///< Of a constant; or the slot of a variable.
  };

  int append(const Expr& e, const Symbols& symbols);
  int64_t evaluate(const Node& node, const SymbolValues& values) const {
    if (node.op == Op::Const) return node.value;
    return node.op == Op::Var ? values.at(static_cast<int>(node.value)) : operate(node, values);
  }
  int64_t operate(const Node& node, const SymbolValues& values) const;
  int64_t evaluate_by_folding(const Node& node, const SymbolValues& values) const;
  int degree(const Node& node, int slot) const;

  std::vector<Node> nodes_;  ///< Operands first.
};

std::vector<Formula> to_formulas(const std::vector<Expr>& exprs, const Symbols& symbols);

}  // namespace tilewright
