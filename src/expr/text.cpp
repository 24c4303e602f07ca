#include "expr/text.h"

#include <array>

#include "support/check.h"

namespace tilewright {
namespace {

struct Spelling {
  std::string_view name;
  int precedence = 0;  ///< Of an infix operator.
};

constexpr auto kSpellings = std::to_array<Spelling>({
    {"const"},         {"var"},        {"load"},          {"address"},   {"cast"},
    {"reinterpret"},   {"pack"},       {"+", 6},          {"-", 6},      {"*", 7},
    {"/", 7},          {"//", 7},      {"%", 7},          {"truncdiv"},  {"truncmod"},
    {"min"},           {"max"},        {"&", 2},          {"|", 1},      {"^", 3},
    {"<<", 5},         {">>", 5},      {"==", 4},         {"!=", 4},     {"<", 4},
    {"<=", 4},         {"not"},        {"neg"},           {"abs"},       {"popcount"},
    {"permute_bytes"}, {"dot_bytes"},  {"look_up_bytes"}, {"select"},    {"fma"},
    {"exp"},           {"exp2"},       {"log"},           {"log2"},      {"log1p"},
    {"sqrt"},          {"rsqrt"},      {"tanh"},          {"sin"},       {"cos"},
    {"erf"},           {"pow"},        {"floor"},         {"ceil"},      {"trunc"},
    {"round"},         {"copysign"},   {"ieee_div"},      {"ieee_sqrt"}, {"fast_exp2"},
    {"fast_log2"},     {"fast_rcp"},   {"fast_rsqrt"},    {"fast_sqrt"}, {"splat"},
    {"lane_numbers"},  {"first_lane"}, {"any_lane"},      {"shuffle"},   {"concat"},
    {"dot_bf16"},      {"dot_i16"},    {"dot_i8"},        {"dot_pairs"}, {"add_halves"},
});
static_assert(kSpellings.size() == static_cast<size_t>(Op::AddHalves) + 1);

using Namer = FunctionRef<std::string(const Expr&)>;

std::string constant_text(const Expr& e) {
  if (e.type().is_bool()) return e->integer != 0 ? "true" : "false";
  if (e.type() == i32) return format("{}", e->integer);
  if (e.type() == f32) return format("{:#}", e->real);
  return e.type().is_float() ? format("{}({})", e.type().name(), e->real)
                             : format("{}({})", e.type().name(), e->integer);
}

std::string list(std::span<const Expr> items, Namer name) {
  std::string text;
  for (const Expr& item : items) text += (text.empty() ? "" : ", ") + to_text(item, name);
  return text;
}

std::string operand(const Expr& e, int at_least, Namer name) {
  const int precedence = kSpellings[static_cast<size_t>(e->op)].precedence;
  return precedence != 0 && precedence < at_least ? "(" + to_text(e, name) + ")" : to_text(e, name);
}

std::string plain_name(const Expr& e) {
  const std::string& name = e->op == Op::Var ? e->name : e->buffer->name;
  return name.empty() ? "_" : name;
}

}  // namespace

std::string_view op_name(Op op) { return kSpellings[static_cast<size_t>(op)].name; }

std::string to_text(const Expr& e, Namer name) {
  if (!e.defined()) return "none";
  switch (e->op) {
    case Op::Const: return constant_text(e);
    case Op::Var: return name(e);
    case Op::Load:
    case Op::Address:
      // Code for a CPU keeps an offset and perhaps a mask, whatever the rank.
      if (e->args.size() < e->buffer->shape.size() || e->args.size() > e->buffer->shape.size() + 1)
        return format("{}{}[@ {}]", e->op == Op::Address ? "&" : "", name(e), list(e->args, name));
      return format("{}{}[{}{}]", e->op == Op::Address ? "&" : "", name(e), list(indices(e), name),
                    has_offset(e) ? " @ " + to_text(offset(e), name) : "");
    case Op::Cast:
    case Op::Pack: return format("{}({})", e.type().name(), list(e->args, name));
    case Op::Reinterpret: return format("as_{}({})", e.type().name(), list(e->args, name));
    default: break;
  }
  const auto [text, precedence] = kSpellings[static_cast<size_t>(e->op)];
  if (precedence == 0) return format("{}({})", text, list(e->args, name));
  const std::string left = operand(e->args[0], precedence, name);
  return format("{} {} {}", left, text, operand(e->args[1], precedence + 1, name));
}

std::string to_text(std::span<const Expr> shape) {
  return "(" + list(shape, [](const Expr& e) { return plain_name(e); }) + ")";
}

std::string Expr::str() const {
  return to_text(*this, [](const Expr& e) { return plain_name(e); });
}

}  // namespace tilewright
