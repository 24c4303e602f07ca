// One kernel's export: what `Signature` checks and `CompiledKernel` chooses, as C.
#include <algorithm>
#include <set>

#include "driver/export/text.h"
#include "ir/names.h"
#include "support/check.h"

namespace tilewright {
namespace exporting {
namespace {

std::string listed(const std::vector<Expr>& all) {
  std::string text;
  for (const Expr& e : all) text += (text.empty() ? "" : ", ") + e.str();
  return text;
}

std::string refusal(const std::string& condition, std::string_view status, std::string_view cause) {
  return format("  if ({}) tw_fail(call, TILEWRIGHT_ERROR_{}, {});\n", condition, status,
                literal(cause));
}

class KernelExport {
 public:
  KernelExport(const Origin& origin, std::string name)
      : origin_(origin), program_(origin.program), symbols_(origin.signature.symbols()) {
    bundle_.name = std::move(name);
    bundle_.summary = format("The kernel `{}`.", program_.name);
    bundle_.target = origin.toolchain.target;
    bundle_.toolchain = &origin.toolchain;
    bundle_.tensors = std::max(static_cast<int>(program_.parameters.size()), 1);
    bundle_.numbers = static_cast<int>(symbols_.size());
  }

  Bundle build() && {
    add_variants();
    add_ports();
    bundle_.source = format(R"(
static void tw_measure(tw_call* call, const int64_t* v, int64_t* bytes) {{
  (void)call, (void)v, (void)bytes;
{}}}

static void tw_perform(tw_call* call, void* const* t, const int64_t* v) {{
{}}}
)",
                            print_measuring(), print_choice());
    return std::move(bundle_);
  }

 private:
  /// The usual variant, and one that relies on no guard, unless the program's own instructions do.
  void add_variants() {
    const size_t guards = origin_.toolchain.guards_of(program_).size();
    bundle_.programs.push_back({origin_.lower(std::vector(guards, false)), &symbols_});
    if (guards == 0) return;
    try {
      bundle_.programs.push_back({origin_.lower(std::vector(guards, true)), &symbols_});
    } catch (const CompileError&) {
      bundle_.summary += " Its tensors and their rows must start on 16 bytes, and lie apart.";
    }
  }

  std::set<int> find_sizes() const {
    std::set<int> slots;
    const auto add = [&](const std::vector<Expr>& all) {
      for (const Expr& e : all) {
        for_each_node(e, [&](const Expr& node) {
          if (node->op == Op::Var) slots.insert(symbols_.slot(node));
        });
      }
    };
    for (const Parameter& parameter : program_.parameters) {
      if (parameter.tensor) add(parameter.tensor->shape), add(parameter.tensor->strides);
    }
    for (const Bundle::Lowered& lowered : bundle_.programs) {
      for (const Workspace& workspace : lowered.program.workspaces) add(workspace.buffer->shape);
    }
    return slots;
  }

  /// The parameters in their order, and then the sizes that only their shapes name.
  void add_ports() {
    std::set<int> sizes = find_sizes();
    for (int place = -1; const Parameter& parameter : program_.parameters) {
      ++place;
      if (const Buffer& tensor = parameter.tensor) {
        const bool is_used = parameter.read || parameter.written;
        std::string note = format("{}[{}]", tensor->type.name(), listed(tensor->shape));
        if (!tensor->contiguous()) note += format(" with strides ({})", listed(tensor->strides));
        note += parameter.written ? ", written" : (is_used ? "" : ", never touched");
        bundle_.ports.push_back({parameter.name, Port::Tensor, place, tensor->type, note,
                                 parameter.written, is_used ? tensor->type.bytes() : 0});
        continue;
      }
      const int slot = symbols_.slot(parameter.scalar);
      const Type type = parameter.scalar.type();
      const Port::Kind kind = sizes.erase(slot) > 0  ? Port::Size
                              : parameter.is_pointer ? Port::Address
                                                     : Port::Scalar;
      const bool is_bits = type.is_float() && type != f32 && type != f64;
      bundle_.ports.push_back({parameter.name, kind, slot, type,
                               kind == Port::Address
                                   ? "an address, which is not checked"
                                   : (is_bits ? "the bits of a " : "") + type.name()});
    }
    for (const int slot : sizes) {
      const Expr& var = symbols_[slot];
      bundle_.ports.push_back({var->name, Port::Size, slot, var.type(), "a size"});
      checks_ += refusal(format("v[{}] < 0", slot), "SIZE", format("`{}` is negative", var->name));
    }
  }

  static std::string overflows(const std::string& value, Type type) {
    return format("{0} != tw_wrap({0}, {1}, {2:d})", value, type.is_bool() ? 1 : type.bits,
                  type.is_signed_integer());
  }

  std::string print_measuring() const {
    std::string text = checks_;
    for (const Port& port : bundle_.ports) {
      if (port.kind == Port::Tensor || port.type.bits == 64) continue;
      text += refusal(overflows(format("v[{}]", port.place), port.type), "SIZE",
                      format("`{}` does not fit its type, {}", port.name, port.type.name()));
    }
    for (const Port& port : bundle_.ports) {
      if (port.kind != Port::Tensor) continue;
      const Buffer& tensor = program_.parameters[port.place].tensor;
      const std::string cause = format("`{}` has a negative or huge extent or stride", port.name);
      for (const Expr& extent : tensor->shape) {
        if (extent->op > Op::Var && extent.type().bits < 64)
          text += refusal(overflows(print_formula(extent, symbols_), extent.type()), "SIZE", cause);
      }
      text += format(
          "  bytes[{}] = tw_span(call, {}, {}, {}, (int64_t[]){{{}}}, (int64_t[]){{{}}});\n",
          port.place, literal(cause), tensor->type.total_bits(), tensor->rank(),
          print_formulas(tensor->shape, symbols_), print_formulas(tensor->strides, symbols_));
    }
    return text;
  }

  /// Whether the layout of every tensor is the usual one.
  std::string print_guards() const {
    std::string text = "1";
    for (const Guard& guard : origin_.toolchain.guards_of(program_)) {
      if (guard.wish == Guard::Apart) continue;
      const auto parameter =
          std::ranges::find(program_.parameters, guard.tensor, &Parameter::tensor);
      text += format(" &&\n      (uintptr_t)t[{}] % {} == 0 && {} != 0",
                     parameter - program_.parameters.begin(), guard.alignment_bytes,
                     print_formula(guard.condition, symbols_));
    }
    return text;
  }

  std::string print_is_idle() const {
    std::string text = "1";
    for (const Launch& kernel : program_.kernels) {
      std::string is_empty = "0";
      for (const Expr& extent : kernel.grid)
        is_empty += format(" || {} <= 0", print_formula(extent, symbols_));
      text += format(" && ({})", is_empty);
    }
    return text;
  }

  std::string print_choice() const {
    const bool has_general = bundle_.programs.size() > 1;
    std::string text = format(R"(  if (call->measures) {{
    const int64_t start = call->taken;
    tw_program_0(call, t, v);
    const int64_t usual = call->taken;
    call->taken = start;
{}    call->taken = tw_max(call->taken, usual);
    return;
  }}
)",
                              has_general ? "    tw_program_1(call, t, v);\n" : "");
    for (const auto& [condition, message, loc] : program_.requirements)
      text += refusal(print_formula(condition, symbols_) + " == 0", "REQUIREMENT", message);
    text += format(R"(  const int is_usual = {};
  if (is_usual && !call->overlaps) {{
    tw_program_0(call, t, v);
    return;
  }}
  if ({}) return;
)",
                   print_guards(), print_is_idle());
    if (has_general) return text + "  tw_program_1(call, t, v);\n";
    return text +
           refusal("!is_usual", "ALIGNMENT",
                   "a tensor is empty, or it or its rows do not start on 16 bytes") +
           refusal("is_usual", "OVERLAP", "a tensor that is written overlaps another");
  }

  const Origin& origin_;
  const Program& program_;
  const Symbols& symbols_;
  Bundle bundle_;
  std::string checks_;
};

}  // namespace
}  // namespace exporting

std::vector<std::string> CompiledKernel::export_to(const std::string& folder,
                                                   const std::string& name) const {
  const Origin origin = Origin::of(*this);
  exporting::expect_exportable(origin);
  const std::string chosen = name.empty() ? Names().fresh(origin.program.name) : name;
  return exporting::write_bundle(exporting::KernelExport(origin, chosen).build(), folder);
}

}  // namespace tilewright
