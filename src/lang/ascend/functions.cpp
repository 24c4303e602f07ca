// The vector operations that apply a function to each element.
#include <algorithm>

#include "lang/ascend/operations.h"
#include "lang/ascend/windows.h"
#include "support/check.h"

namespace tilewright::ascend {
namespace {

using Values = const std::vector<Expr>&;

struct Function {
  enum Kind : uint8_t {
    Any,
    Real,  ///< It takes floats, and rounds once.
    Bits,
    Test,  ///< A scalar takes the type of the other input, and not that of the result.
  };

  std::string_view name;
  size_t inputs;
  Kind kind;
  Expr (*value)(Values x);
};

Expr quotient(Values x) {
  return x[0].type().is_float() || x[1].type().is_float() ? x[0] / x[1] : trunc_div(x[0], x[1]);
}

/// Of integers it is exact below 2^53.
Expr power(Values x) {
  if (x[0].type().is_float() || x[1].type().is_float()) return pow(x[0], x[1]);
  return cast(x[0].type(), cast(i64, round(pow(cast(f64, x[0]), cast(f64, x[1])))));
}

constexpr auto kFunctions = std::to_array<Function>({
    {"vadd", 2, Function::Any, [](Values x) { return x[0] + x[1]; }},
    {"vsub", 2, Function::Any, [](Values x) { return x[0] - x[1]; }},
    {"vmul", 2, Function::Any, [](Values x) { return x[0] * x[1]; }},
    {"vdiv", 2, Function::Any, quotient},
    {"vmax", 2, Function::Any, [](Values x) { return max(x[0], x[1]); }},
    {"vmin", 2, Function::Any, [](Values x) { return min(x[0], x[1]); }},
    {"vpow", 2, Function::Any, power},
    {"vand", 2, Function::Bits, [](Values x) { return x[0] & x[1]; }},
    {"vor", 2, Function::Bits, [](Values x) { return x[0] | x[1]; }},
    {"vxor", 2, Function::Bits, [](Values x) { return x[0] ^ x[1]; }},
    {"vnot", 1, Function::Bits, [](Values x) { return ~x[0]; }},
    {"vshl", 2, Function::Any, [](Values x) { return x[0] << x[1]; }},
    {"vshr", 2, Function::Any, [](Values x) { return x[0] >> x[1]; }},
    {"vabs", 1, Function::Any, [](Values x) { return abs(x[0]); }},
    {"vrelu", 1, Function::Any, [](Values x) { return max(x[0], make_zero(x[0].type())); }},
    {"vexp", 1, Function::Real, [](Values x) { return exp(x[0]); }},
    {"vexp2", 1, Function::Real, [](Values x) { return exp2(x[0]); }},
    {"vln", 1, Function::Real, [](Values x) { return log(x[0]); }},
    {"vlog2", 1, Function::Real, [](Values x) { return log2(x[0]); }},
    {"vsqrt", 1, Function::Real, [](Values x) { return sqrt(x[0]); }},
    {"vrsqrt", 1, Function::Real, [](Values x) { return rsqrt(x[0]); }},
    {"vrec", 1, Function::Real, [](Values x) { return 1.0 / x[0]; }},
    {"vsigmoid", 1, Function::Real, [](Values x) { return sigmoid(x[0]); }},
    {"vsin", 1, Function::Real, [](Values x) { return sin(x[0]); }},
    {"vcos", 1, Function::Real, [](Values x) { return cos(x[0]); }},
    {"verf", 1, Function::Real, [](Values x) { return erf(x[0]); }},
    {"vtanh", 1, Function::Real, [](Values x) { return tanh(x[0]); }},
    {"vbrc", 1, Function::Any, [](Values x) { return x[0]; }},
    {"vclamp", 3, Function::Any, [](Values x) { return min(max(x[0], x[1]), x[2]); }},
    {"vselect", 3, Function::Any, [](Values x) { return select(cast(boolean, x[0]), x[1], x[2]); }},
    {"vcmp eq", 2, Function::Test, [](Values x) { return x[0] == x[1]; }},
    {"vcmp ne", 2, Function::Test, [](Values x) { return x[0] != x[1]; }},
    {"vcmp lt", 2, Function::Test, [](Values x) { return x[0] < x[1]; }},
    {"vcmp le", 2, Function::Test, [](Values x) { return x[0] <= x[1]; }},
    {"vcmp gt", 2, Function::Test, [](Values x) { return x[0] > x[1]; }},
    {"vcmp ge", 2, Function::Test, [](Values x) { return x[0] >= x[1]; }},
});

/// An input as `function` takes it, for a result of type `out`.
Expr prepared(const Function& function, const Expr& x, Type out, const Loc& loc) {
  const Type type = x.type();
  if (function.kind == Function::Bits)
    return type.is_float() ? reinterpret({Type::UInt, type.bits}, x) : x;
  if (function.kind == Function::Real) {
    if (!out.is_float())
      throw CompileError(loc, format("{} gives floats, but the result has the type {}",
                                     function.name, out.name()));
    return cast(type == f64 || out == f64 ? f64 : f32, x);
  }
  const bool widens = function.kind == Function::Any && out.bits > type.bits &&
                      (out.is_float() || !type.is_float());
  return widens ? cast(out, x) : x;
}

}  // namespace

std::vector<std::pair<std::string_view, size_t>> function_names() {
  std::vector<std::pair<std::string_view, size_t>> names;
  for (const Function& function : kFunctions) names.emplace_back(function.name, function.inputs);
  return names;
}

void apply(Builder& builder, std::string_view name, const std::vector<Input>& inputs,
           const Operand& out, const Loc& loc) {
  const auto* function = std::ranges::find(kFunctions, name, &Function::name);
  TILE_CHECK(function != kFunctions.end() && function->inputs == inputs.size());
  const Type type = out.buffer()->type;
  std::vector<Expr> extents = region_of(out).extents;
  std::vector<Window> tiles;
  for (const Input& input : inputs) {
    if (const auto* tile = std::get_if<Operand>(&input))
      tiles.push_back(broadcast(name, *tile, out, extents, loc));
  }
  std::vector<Expr> scalars(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto* scalar = std::get_if<Expr>(&inputs[i]);
    if (scalar == nullptr) continue;
    const Type compared = tiles.empty() ? scalar->type() : tiles[0].buffer()->type;
    const bool has_fraction =
        function->kind == Function::Test && scalar->type().is_float() && !compared.is_float();
    const bool keeps_type = has_fraction || (name == "vselect" && i == 0);
    scalars[i] = builder.bind(
        "",
        keeps_type ? *scalar
                   : tilewright::cast(function->kind == Function::Test ? compared : type, *scalar),
        loc);
  }
  const auto store = [&](const WindowStep& step) {
    std::vector<Expr> values = scalars;
    auto next = step.values.begin();
    for (Expr& value : values)
      value = prepared(*function, value.defined() ? value : *next++, type, loc);
    Expr result = function->value(values);
    if (function->kind == Function::Bits && type.is_float())
      result = reinterpret(type, tilewright::cast({Type::UInt, type.bits}, result));
    return make_store(step.target, result, loc);
  };
  builder.sweep(extents, aligned(out.corner, extents.size()), tiles, store, loc);
}

void arange(Builder& builder, const Operand& out, const std::vector<Expr>& strides,
            const Expr& offset, const Loc& loc) {
  const std::vector<Expr> extents = region_of(out).extents;
  const std::vector<int> axes = region_of(out).axes(static_cast<int>(strides.size()));
  if (strides.size() != axes.size()) {
    throw CompileError(loc,
                       format("arange: `{}` has {} dimensions, so it takes as many strides, not {}",
                              out.buffer()->name, extents.size(), strides.size()));
  }
  const Expr first = builder.bind("offset", offset, loc);
  std::vector<Expr> steps;
  for (const Expr& stride : strides) steps.push_back(builder.bind("stride", stride, loc));
  const auto store = [&](const WindowStep& step) {
    Expr value = first;
    for (size_t d = 0; d < steps.size(); ++d) value = value + step.index[axes[d]] * steps[d];
    return make_store(step.target, value, loc);
  };
  builder.sweep(extents, aligned(out.corner, extents.size()), {}, store, loc);
}

}  // namespace tilewright::ascend
