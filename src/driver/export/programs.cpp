// What `runtime/plan.cpp` and `runtime/formula.cpp` interpret, as C.
#include <algorithm>

#include "driver/export/text.h"
#include "runtime/plan.h"
#include "support/check.h"

namespace tilewright::exporting {
namespace {

bool is_plain(Type type) { return type == i32 || type == i64 || type == boolean; }

/// Floats are held as their bits, and computed on as doubles, which rounds `f32` rightly too.
class FormulaPrinter {
 public:
  explicit FormulaPrinter(const Symbols& symbols) : symbols_(symbols) {}

  std::string held(const Expr& e) const {
    if (e->op == Op::Var) return format("v[{}]", symbols_.slot(e));
    if (e->op == Op::Const)
      return print_integer(e.as_int().value_or(static_cast<int64_t>(constant_bits(e))));
    if (e->op == Op::Select)
      return format("({} ? {} : {})", held(e->args[0]), held(e->args[1]), held(e->args[2]));
    if (e->args.empty() || is_access(e)) refuse(e);
    const Type from = e->args[0].type();
    if (e.type().is_float()) return format("tw_{}_bits({})", float_name(e), on_floats(e));
    if (e->op >= Op::Eq && e->op <= Op::Le) {
      const auto operand = [&](const Expr& x) { return from.is_bool() ? held(x) : value(x); };
      return format("({} {} {})", operand(e->args[0]), op_name(e->op), operand(e->args[1]));
    }
    if (e->op == Op::Cast && e.type().is_bool()) return format("({} != 0)", value(e->args[0]));
    if (from.is_float() && (e->op != Op::Cast || !is_plain(e.type()))) refuse(e);
    if (from.is_float()) return format("tw_saturate({}, {})", value(e->args[0]), e.type().bits);
    const bool stays_wide = is_plain(e.type()) && e->op != Op::Cast && e->op != Op::Shl;
    if (stays_wide || e.type().bits == 64) return on_integers(e);
    return format("tw_wrap({}, {}, {:d})", on_integers(e), e.type().bits,
                  e.type().is_signed_integer());
  }

 private:
  [[noreturn]] void refuse(const Expr& e) const {
    throw CompileError(symbols_.loc(),
                       format("exported code cannot work out `{}` before the launch", e.str()))
        .hint("compute it in the kernel, or pass it as a scalar");
  }

  const char* float_name(const Expr& e) const {
    if (e.type() != f32 && e.type() != f64) refuse(e);
    return e.type() == f32 ? "float" : "double";
  }

  /// In a C type that compares and converts as its own does.
  std::string value(const Expr& e) const {
    if (e.type().is_float()) return format("tw_{}({})", float_name(e), held(e));
    return e.type() == u64 ? "(uint64_t)" + held(e) : held(e);
  }

  std::string on_floats(const Expr& e) const {
    std::string a = value(e->args[0]);
    if (e->op >= Op::Add && e->op <= Op::Div)
      return format("{} {} {}", a, op_name(e->op), value(e->args[1]));
    if (e->op == Op::Cast) return a;
    if (e->op == Op::Neg) return "-" + a;
    if (e->op != Op::Floor && e->op != Op::Ceil) refuse(e);
    return format("__builtin_{}({})", e->op == Op::Floor ? "floor" : "ceil", a);
  }

  std::string on_integers(const Expr& e) const {
    const bool is_logical = e.type().is_bool();
    std::string a = held(e->args[0]);
    const std::string b = e->args.size() > 1 ? held(e->args[1]) : "";
    const auto with_sign = [&](std::string_view name, std::string_view more = "") {
      if (e.type() == u64) refuse(e);
      return format("tw_{}({}{}, {})", name, more, a, b);
    };
    switch (e->op) {
      case Op::Add:
      case Op::Sub:
      case Op::Mul: return format("TW_WRAPPING({}, {}, {})", a, op_name(e->op), b);
      case Op::Neg: return format("TW_WRAPPING(0, -, {})", a);
      case Op::FloorDiv: return with_sign("floordiv", "call, ");
      case Op::FloorMod: return with_sign("floormod", "call, ");
      case Op::TruncDiv: return with_sign("truncdiv", "call, ");
      case Op::TruncMod: return with_sign("truncmod", "call, ");
      case Op::Min: return with_sign("min");
      case Op::Max: return with_sign("max");
      case Op::Shr: return with_sign("shr");
      case Op::Shl: return format("tw_shl({}, {})", a, b);
      case Op::And: return format("({} {} {})", a, is_logical ? "&&" : "&", b);
      case Op::Or: return format("({} {} {})", a, is_logical ? "||" : "|", b);
      case Op::Xor: return format("({} ^ {})", a, b);
      case Op::Not: return format("({}{})", is_logical ? '!' : '~', a);
      case Op::Cast: return a;
      default: refuse(e);
    }
  }

  const Symbols& symbols_;
};

std::string print_tensor(const Program& program, const Buffer& tensor) {
  const int64_t number = tensor_number(program, tensor);
  const int64_t given = std::ssize(program.parameters);
  return number < given ? format("t[{}]", number) : format("room{}", number - given);
}

std::string print_launch(const Bundle::Lowered& lowered, const Launch& kernel, int number) {
  const Symbols& symbols = *lowered.symbols;
  std::vector<Binding> resident;
  if (kernel.resident.defined()) resident.push_back({kernel.resident, symbols[Symbols::kResident]});
  const auto list = [&](std::vector<Expr> all) {
    for (Expr& e : all) e = substitute(e, resident);
    return print_formulas(all, symbols);
  };
  std::vector<Expr> grid = kernel.grid;
  grid.resize(3, 1);
  std::string tensors;
  for (const Buffer& tensor : kernel.tensors)
    tensors += print_tensor(lowered.program, tensor) + ", ";
  std::string maps;
  for (const TensorMap& map : kernel.tensor_maps) {
    maps += format("\n        {{{}, {}, {}, {}, {{{}}}, {{{}}}, {{{}}}}},",
                   print_tensor(lowered.program, map.tensor), map.element_bytes, map.swizzle_bytes,
                   map.box.size(), list({map.box.begin(), map.box.end()}), list(map.extents),
                   list(map.strides_bytes));
  }
  return format(R"(  {{  // {}
    v[{}] = tw_resident(call, {});
    const int64_t grid[] = {{{}}};
    if (grid[0] > 0 && grid[1] > 0 && grid[2] > 0) {{
      {}
      void* tensors[] = {{{}0}};
      int64_t scalars[] = {{{}}};
      if (!call->status) tw_launch(call, {}, grid, maps, tensors, scalars);
    }}
  }}
)",
                as_comment(kernel.name), Symbols::kResident, number, list(grid),
                maps.empty() ? "const tw_map* maps = 0;" : "const tw_map maps[] = {" + maps + "};",
                tensors, list(kernel.scalars), number);
}

}  // namespace

std::string print_integer(int64_t value) {
  return value == INT64_MIN ? "INT64_MIN" : format("{}LL", value);
}

std::string as_comment(std::string_view text) {
  std::string out(text);
  std::ranges::replace_if(
      out, [](char c) { return c < ' ' || c > '~' || c == '\\' || c == '?'; }, '.');
  return out;
}

std::string print_formula(const Expr& e, const Symbols& symbols) {
  return FormulaPrinter(symbols).held(e);
}

std::string print_formulas(const std::vector<Expr>& all, const Symbols& symbols) {
  std::string text;
  for (const Expr& e : all) text += (text.empty() ? "" : ", ") + print_formula(e, symbols);
  return text.empty() ? "0" : text;
}

std::string print_programs(const Bundle& bundle) {
  std::string text;
  int kernels = 0;
  for (int number = 0; const Bundle::Lowered& lowered : bundle.programs) {
    const Program& program = lowered.program;
    text += format(R"(
// {0}
static void tw_program_{1}(tw_call* call, void* const* t, const int64_t* given) {{
  int64_t v[{2}];
  __builtin_memcpy(v, given, sizeof v);
  (void)t;
)",
                   as_comment(program.name), number++, lowered.symbols->size());
    for (int i = 0; const auto& [buffer, cleared] : program.workspaces) {
      text += format(
          "  const int64_t bytes{0} = tw_span(call, {1}, {2}, {3}, (int64_t[]){{{4}}}, 0);\n"
          "  void* room{0} = tw_take(call, bytes{0});\n",
          i, literal(format("the workspace `{}` has a negative or huge extent", buffer->name)),
          buffer->type.total_bits(), buffer->rank(),
          print_formulas(buffer->shape, *lowered.symbols));
      text += cleared ? format("  if (tw_runs(call)) tw_clear(call, room{0}, bytes{0});\n", i)
                      : format("  (void)room{};\n", i);
      ++i;
    }
    text += "  if (!tw_runs(call)) return;\n";
    for (const Launch& kernel : program.kernels) text += print_launch(lowered, kernel, kernels++);
    text += "}\n";
  }
  return text;
}

}  // namespace tilewright::exporting
