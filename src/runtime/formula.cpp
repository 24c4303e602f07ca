#include "runtime/formula.h"

#include <algorithm>
#include <bit>

#include "support/check.h"
#include "support/formats.h"

namespace tilewright {
namespace {

bool is_plain(Type type) { return type == i32 || type == i64 || type == boolean; }

int64_t held_form(const Expr& constant) {
  return constant.as_int().value_or(static_cast<int64_t>(constant_bits(constant)));
}

int64_t divide(Op op, int64_t a, int64_t b, const Loc& loc) {
  if (b == 0) throw ArgumentError(loc, "with these arguments, a size is divided by zero");
  const bool quotient = op == Op::FloorDiv || op == Op::TruncDiv;
  if (b > 0 && a >= 0 && (b & (b - 1)) == 0)
    return quotient ? a >> std::countr_zero<uint64_t>(b) : a & (b - 1);
  if (b == -1) return quotient ? static_cast<int64_t>(-static_cast<uint64_t>(a)) : 0;
  const bool adjust =
      (op == Op::FloorDiv || op == Op::FloorMod) && a % b != 0 && (a < 0) != (b < 0);
  return quotient ? a / b - (adjust ? 1 : 0) : a % b + (adjust ? b : 0);
}

}  // namespace

void Symbols::add(const Expr& e) {
  for_each_node(e, [&](const Expr& node) {
    const auto is_node = [&](const Expr& var) { return var.get() == node.get(); };
    if (node->op == Op::Var && std::ranges::none_of(vars_, is_node)) vars_.push_back(node);
  });
}

int Symbols::slot(const Expr& var) const {
  const auto found = std::ranges::find(vars_, var.get(), &Expr::get);
  if (found != vars_.end()) return static_cast<int>(found - vars_.begin());
  throw CompileError(loc_, format("no parameter gives a value to `{}`", var->name))
      .hint("use it in the shape of a tensor, or pass it as a scalar");
}

void SymbolValues::fail_unbound(int slot) const {
  throw ArgumentError(symbols_->loc(), format("the arguments do not determine the size `{}`",
                                              (*symbols_)[slot]->name))
      .hint("a size is read from a given tensor whose extent or stride is linear in it");
}

int Formula::append(const Expr& e, const Symbols& symbols) {
  if (is_access(e)) {
    throw CompileError(symbols.loc(), format("`{}` is needed before the launch, so it cannot read "
                                             "a tensor",
                                             e.str()));
  }
  Node node{e->op, e.type(),
            is_plain(e.type()) && (e->args.empty() || is_plain(e->args[0].type()))};
  for (const Expr& arg : e->args) node.args.at(node.arity++) = append(arg, symbols);
  if (e->op == Op::Const) node.value = held_form(e);
  if (e->op == Op::Var) node.value = symbols.slot(e);
  nodes_.push_back(node);
  return static_cast<int>(nodes_.size()) - 1;
}

int64_t Formula::operate(const Node& node, const SymbolValues& values) const {
  if (!node.is_plain) return evaluate_by_folding(node, values);
  const auto operand = [&](int i) { return evaluate(nodes_[node.args[i]], values); };
  const int64_t a = operand(0);
  const auto wrapping = static_cast<uint64_t>(a);
  const bool logical = node.type.is_bool();
  switch (node.op) {
    case Op::Add: return static_cast<int64_t>(wrapping + operand(1));
    case Op::Sub: return static_cast<int64_t>(wrapping - operand(1));
    case Op::Mul: return static_cast<int64_t>(wrapping * operand(1));
    case Op::FloorDiv:
    case Op::FloorMod:
    case Op::TruncDiv:
    case Op::TruncMod: return divide(node.op, a, operand(1), values.symbols().loc());
    case Op::Min: return std::min(a, operand(1));
    case Op::Max: return std::max(a, operand(1));
    case Op::And: return logical && a == 0 ? 0 : a & operand(1);
    case Op::Or: return logical && a != 0 ? 1 : a | operand(1);
    case Op::Not: return logical ? a ^ 1 : ~a;
    case Op::Eq: return a == operand(1) ? 1 : 0;
    case Op::Ne: return a != operand(1) ? 1 : 0;
    case Op::Lt: return a < operand(1) ? 1 : 0;
    case Op::Le: return a <= operand(1) ? 1 : 0;
    case Op::Select: return operand(a != 0 ? 1 : 2);
    case Op::Cast:
      return logical ? int64_t{a != 0} : node.type == i32 ? static_cast<int32_t>(a) : a;
    default: return evaluate_by_folding(node, values);
  }
}

/// Floats, unsigned integers and shifts are rare here, and the constant folder knows their rules.
int64_t Formula::evaluate_by_folding(const Node& node, const SymbolValues& values) const {
  std::vector<Expr> args;
  for (int i = 0; i < node.arity; ++i) {
    const Node& arg = nodes_[node.args[i]];
    const int64_t value = evaluate(arg, values);
    args.push_back(arg.type.is_float() ? make_float(arg.type, decode(arg.type, value))
                                       : make_int(arg.type, value));
  }
  const Expr result = fold(node.op, node.type, std::move(args));
  if (result->op == Op::Const) return held_form(result);
  throw ArgumentError(values.symbols().loc(),
                      format("`{}` cannot be evaluated before the launch", result.str()));
}

bool Formula::is_known(const SymbolValues& values) const {
  return std::ranges::all_of(nodes_, [&](const Node& node) {
    return node.op != Op::Var || values.has(static_cast<int>(node.value));
  });
}

std::optional<int> Formula::linear_unknown(const SymbolValues& values) const {
  std::optional<int> unknown;
  for (const Node& node : nodes_) {
    if (node.op != Op::Var || values.has(static_cast<int>(node.value))) continue;
    if (unknown && *unknown != node.value) return std::nullopt;
    unknown = node.value;
  }
  return unknown && degree(nodes_.back(), *unknown) == 1 ? unknown : std::nullopt;
}

/// As a polynomial in the symbol; more than 1 if it is none.
int Formula::degree(const Node& node, int slot) const {
  if (node.op == Op::Var) return node.value == slot ? 1 : 0;
  int sum = 0;
  int highest = 0;
  for (int i = 0; i < node.arity; ++i) {
    const int part = degree(nodes_[node.args[i]], slot);
    sum += part;
    highest = std::max(highest, part);
  }
  const bool additive = node.op == Op::Add || node.op == Op::Sub || node.op == Op::Neg ||
                        (node.op == Op::Cast && node.type.is_integer());
  if (additive) return highest;
  return node.op == Op::Mul ? sum : 2 * highest;
}

std::vector<Formula> to_formulas(const std::vector<Expr>& exprs, const Symbols& symbols) {
  std::vector<Formula> formulas;
  formulas.reserve(exprs.size());
  for (const Expr& e : exprs) formulas.emplace_back(e, symbols);
  return formulas;
}

}  // namespace tilewright
