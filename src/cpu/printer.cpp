#include "cpu/printer.h"

#include <utility>

#include "cpu/values.h"
#include "ir/walk.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::cpu {
namespace {

/// Coroutines share the function's frame. One that must wait notes a label, and jumps to a
/// scheduler that resumes the next. So whatever is live at such a label is declared for the whole
/// function.
class KernelPrinter {
 public:
  KernelPrinter(const Launch& kernel, Prelude& prelude, std::vector<Failure>& failures)
      : kernel_(kernel), prelude_(prelude), values_(prelude), failures_(failures) {}

  std::string print(const std::string& entry) && {
    add_parameters();
    block(kernel_.body);
    line("return 0;");
    if (labels_ > 0) add_scheduler();
    return format(
        "\n// {0}\nstatic int {1}_block({2}) {{\n{3}{4}}}\n\n"
        "int {1}(void* const* tensors, const i64* scalars, u8* memory, int x, int y, int z) {{\n"
        "  return {1}_block({5});\n}}\n",
        kernel_.name, entry, parameters_, declarations_, text_, arguments_);
  }

 private:
  void add_parameters() {
    const auto add = [&](const std::string& parameter, const std::string& argument) {
      parameters_ += (parameters_.empty() ? "\n    " : ",\n    ") + parameter;
      arguments_ += (arguments_.empty() ? "\n      " : ",\n      ") + argument;
    };
    for (size_t i = 0; const Buffer& tensor : kernel_.tensors) {
      const Type type = tensor->type.lanes == 1 ? tensor->type : u8;
      add(format("{}* {}", element_type(type, prelude_), values_.declare(tensor)),
          format("tensors[{}]", i++));
    }
    for (size_t i = 0; const Expr& scalar : kernel_.scalars) {
      const Type bits{Type::UInt, scalar.type().bits};
      add(format("{} {}", prelude_.type(scalar.type()), values_.declare(scalar)),
          values_.from_bits(scalar.type(), values_.convert(i64, bits, format("scalars[{}]", i++))));
    }
    for (const auto& [buffer, offset] : kernel_.shared) {
      add(format("{}* restrict {}", element_type(buffer->type, prelude_), values_.declare(buffer)),
          format("(void*)(memory + {})", offset));
    }
    for (size_t i = 0; i < kernel_.block.size(); ++i)
      add("i32 " + values_.declare(kernel_.block[i]), std::string(1, "xyz"[i]));
    // The compiler must not see that this is a null pointer.
    if (any_node(kernel_.body,
                 [](const Expr& e) { return is_access(e) && e->buffer->is_addressed; }))
      declarations_ += "  u8* address_zero = 0;\n  __asm__(\"\" : \"+r\"(address_zero));\n";
  }

  void line(const std::string& content) { text_ += std::string(2 * depth_, ' ') + content + "\n"; }

  void nest(const std::string& header, const Block& body, bool closes = true) {
    line(header + " {");
    ++depth_;
    block(body);
    --depth_;
    if (closes) line("}");
  }

  static bool suspends(const Block& body) {
    return calls(body, Intrinsic::Await) || contains<Share>(body);
  }

  void block(const Block& body) {
    const bool outer = std::exchange(suspends_, suspends_ && suspends(body));
    for (const Stmt& stmt : body)
      std::visit([&](const auto& s) { print(s, stmt.loc()); }, stmt->kind);
    suspends_ = outer;
  }

  /// Gives what an assignment to it starts with.
  std::string declare(const std::string& type, const std::string& name) {
    if (!suspends_) return format("{} {}", type, name);
    declarations_ += format("  {} {};\n", type, name);
    return name;
  }

  void bind(const Expr& var, const std::string& value) {
    line(format("{} = {};", declare(prelude_.type(var.type()), values_.declare(var)), value));
  }

  int add_failure(bool is_deadlock, const Loc& loc, std::string message) {
    failures_.push_back({is_deadlock, loc.file, loc.line, std::move(message)});
    return static_cast<int>(failures_.size());
  }

  void print(const Let& s, const Loc& /*loc*/) { bind(s.var, values_(s.value)); }

  void print(const Allocate& s, const Loc& /*loc*/) {
    const Type type = s.buffer->type;
    const int64_t count =
        type.lanes > 1 ? s.buffer->elements() : pieces(s.buffer->bytes(), type.bytes());
    const std::string array =
        format("{} {}[{}];", element_type(type, prelude_), values_.declare(s.buffer), count);
    suspends_ ? void(declarations_ += format("  {}\n", array)) : line(array);
  }

  void print(const Store& s, const Loc& /*loc*/) { line(values_.store(s.target, s.value) + ";"); }

  void print(const If& s, const Loc& /*loc*/) {
    nest(format("if ({})", values_(s.condition)), s.then_body, s.else_body.empty());
    if (!s.else_body.empty()) nest("} else", s.else_body);
  }

  void print(const For& s, const Loc& /*loc*/) {
    const std::string type = prelude_.type(s.var.type());
    std::string extent = values_(s.extent);
    if (s.extent->op > Op::Var) {
      const std::string trips = values_.fresh("trips");
      line(format("{} = {};", declare(prelude_.type(s.extent.type()), trips), extent));
      extent = trips;
    }
    if (s.kind == LoopKind::Unrolled) line(format("#pragma GCC unroll {}", constant(s.extent)));
    const std::string var = values_.declare(s.var);
    nest(format("for ({0} = 0; {1} < {2}; ++{1})", declare(type, var), var, extent), s.body);
  }

  void print(const While& s, const Loc& /*loc*/) {
    nest(format("while ({})", values_(s.condition)), s.body);
  }
  void print(const Jump& s, const Loc& /*loc*/) { line(s.leaves ? "break;" : "continue;"); }

  void print(const Call& s, const Loc& loc) {
    switch (s.intrinsic) {
      case Intrinsic::Exit: return line("return 0;");
      case Intrinsic::Assert:
        return line(
            format("if (!({})) return {};", values_(s.args[0]), add_failure(false, loc, s.text)));
      case Intrinsic::Prefetch:
        return line(format("{}({});", prelude_.use("prefetch" + s.text, u64), values_(s.args[0])));
      case Intrinsic::FreeRegisters: return line(prelude_.use("freeregisters", f32) + "();");
      case Intrinsic::StreamStore: return line(values_.stream(s.args[0], s.args[1]) + ";");
      case Intrinsic::Print: return print_values(s);
      case Intrinsic::Await:
        return await(
            values_(s.args[0]),
            format("tw_stuck = {}; ", add_failure(true, loc, "no role can end this wait")));
      case Intrinsic::CompareSwap: {
        const std::string expected = values_(s.args[1]);
        const std::string desired = values_(s.args[2]);
        return bind(s.result, format("{}({}, {}, {})", prelude_.use("compareswap", s.result.type()),
                                     values_.place(s.args[0]), expected, desired));
      }
      default: internal_error(format("`{}` was not lowered", info(s.intrinsic).name), loc);
    }
  }

  void print_values(const Call& s) {
    std::string pattern = "%s";
    std::string arguments = literal(s.text);
    for (const Expr& arg : s.args) {
      const Type shown = arg.type().is_float() ? f64 : (arg.type() == u64 ? u64 : i64);
      if (!s.text.empty() || &arg != s.args.data()) pattern += ' ';
      pattern += shown == f64 ? "%f" : (shown == u64 ? "%llu" : "%lld");
      arguments += ", " + values_.convert(arg.type(), shown, values_(arg));
    }
    line(format("{{ int fflush(void*); __builtin_printf(\"{}\\n\", {}); fflush(0); }}", pattern,
                arguments));
  }

  // Coroutines. `tw_next` holds the label at which each goes on, or 0 if it is not running.

  void await(const std::string& condition, const std::string& note) {
    const int label = ++labels_;
    line(format("tw_{0}: if (!({1})) {{ {2}tw_next[{3}] = {0}; goto tw_schedule; }}", label,
                condition, note, task_));
    line("tw_idle = 0;");
  }

  void print(const Share& s, const Loc& /*loc*/) {
    const int first_task = tasks_;
    const int first_label = labels_ + 1;
    tasks_ += static_cast<int>(s.body.size());
    labels_ += static_cast<int>(s.body.size());
    std::string all_ended;
    for (int i = 0; i < std::ssize(s.body); ++i) {
      line(format("tw_next[{}] = {};", first_task + i, first_label + i));
      all_ended += format("{}!tw_next[{}]", i > 0 ? " && " : "", first_task + i);
    }
    await(all_ended, "");
    for (int i = 0; i < std::ssize(s.body); ++i) {
      const int outer = std::exchange(task_, first_task + i);
      nest(format("if (0) {{ tw_{}: tw_idle = 0;", first_label + i), s.body[i].as<Role>()->body,
           false);
      line(format("}} tw_next[{}] = tw_idle = 0; goto tw_schedule; }}", task_));
      task_ = outer;
    }
  }

  void add_scheduler() {
    declarations_ +=
        format("  int tw_next[{}] = {{0}}, tw_task = 0, tw_idle = 0, tw_stuck = 0;\n", tasks_);
    line("tw_schedule:");
    line(format("if (tw_idle++ > {}) return tw_stuck;", tasks_));
    line(format("switch (tw_next[tw_task = (tw_task + 1) % {}]) {{", tasks_));
    for (int label = 1; label <= labels_; ++label) line(format("  case {0}: goto tw_{0};", label));
    line("  default: goto tw_schedule;");
    line("}");
  }

  template <class Other>
  void print(const Other& /*stmt*/, const Loc& loc) {
    internal_error("a collective operation was not lowered", loc);
  }

  const Launch& kernel_;
  Prelude& prelude_;
  Values values_;
  std::vector<Failure>& failures_;
  std::string parameters_, arguments_, declarations_, text_;
  size_t depth_ = 1;
  bool suspends_ = true;  ///< Whether the block being printed may.
  int labels_ = 0;
  int tasks_ = 1;
  int task_ = 0;
};

}  // namespace

std::string literal(std::string_view text) {
  std::string out = "\"";
  for (const unsigned char c : text) {
    if (c >= ' ' && c <= '~' && c != '"' && c != '\\' && c != '?') {
      out += static_cast<char>(c);
    } else {
      out += format("\\{:03o}", c);
    }
  }
  return out + '"';
}

std::string entry_name(size_t kernel) { return format("tilewright_kernel_{}", kernel); }

std::string print_kernel(const Launch& kernel, const std::string& entry, Prelude& prelude,
                         std::vector<Failure>& failures) {
  return KernelPrinter(kernel, prelude, failures).print(entry);
}

std::string print_c(const Program& lowered, Cpu cpu, std::vector<Failure>& failures) {
  Prelude prelude(cpu);
  std::string kernels;
  for (size_t i = 0; i < lowered.kernels.size(); ++i)
    kernels += print_kernel(lowered.kernels[i], entry_name(i), prelude, failures);
  return format("// {}, for {}.\n", lowered.name, cpu.name()) + prelude.text() + kernels;
}

}  // namespace tilewright::cpu
