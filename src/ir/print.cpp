#include "ir/print.h"

#include <array>

#include "expr/text.h"
#include "ir/names.h"
#include "ir/walk.h"
#include "layout/layout.h"
#include "support/check.h"

namespace tilewright {
namespace {

class Printer {
 public:
  /// Buffers are declared at the top, as they are met.
  std::string text() const { return declarations_ + text_; }

  void program(const Program& p) {
    const Options& o = p.options;
    line(format(
        "program {} (fast_math {}, portable_math {}, implicit_barriers {}, warp_specialize {}, "
        "tma {}, wgmma {})",
        p.name, o.fast_math, o.portable_math, o.implicit_barriers, o.warp_specialize, o.tma,
        o.wgmma));
    if (p.takes_any_shape) line("tensors may have any shape");
    for (const Parameter& parameter : p.parameters) {
      line(format("{} {} = {}", parameter.output ? "output" : "input", parameter.name,
                  parameter.tensor ? name(parameter.tensor) : binding(parameter.scalar)));
    }
    for (const Workspace& workspace : p.workspaces) {
      line(format("workspace {}{}", name(workspace.buffer), workspace.cleared ? " cleared" : ""));
    }
    for (const Requirement& requirement : p.requirements) {
      line(format("require {} \"{}\"", str(requirement.condition), requirement.message));
    }
    for (const Launch& k : p.kernels) kernel(k);
    if (!p.foreign_source.empty()) line("foreign source:\n" + p.foreign_source);
  }

  void block(const Block& body) {
    for (const Stmt& stmt : body) std::visit([&](const auto& s) { print(s); }, stmt->kind);
  }

 private:
  void kernel(const Launch& k) {
    const std::string indices = list(k.block);
    const std::string grid = list(k.grid);
    const std::string thread = str(k.thread);
    has_units_ = k.is_npu && k.units.empty();
    nest(format("{}kernel {} for {} in ({}), {} in {}, panel {}", k.is_npu ? "npu " : "", k.name,
                indices, grid, thread, k.threads, k.panel),
         k.body);
    line(format("{} blocks at least, clusters of ({}, {}, {}){}{}", k.min_blocks, k.cluster[0],
                k.cluster[1], k.cluster[2], k.cooperative ? ", cooperative" : "",
                k.dependent ? ", dependent" : ""));
    for (const auto& [buffer, threads, swizzle_bytes] : k.annotations) {
      line(format("{} is {}", name(buffer),
                  threads ? describe(*threads) : format("swizzled by {}", swizzle_bytes)));
    }
    for (const Placement& place : k.shared) {
      line(format("{} is at byte {}", name(place.buffer), place.offset_bytes));
    }
  }

  static std::string describe(const ThreadMap& map) {
    if (!map.layout) return "on threads in no regular order";
    std::string text = format("on threads from {}", map.first_thread);
    for (const auto* digits : {&map.layout->threads, &map.layout->registers}) {
      text += digits == &map.layout->threads ? "" : ", in registers";
      for (const auto& [extent, axis, stride] : *digits)
        text += format(" {}x{}@{}", extent, stride, axis);
    }
    return format("{} of {} axes", text, map.layout->shape.size());
  }

  void line(const std::string& content) { text_ += std::string(2 * depth_, ' ') + content + "\n"; }

  void nest(const std::string& header, const Block& body) {
    line(header + ":");
    ++depth_;
    block(body);
    --depth_;
  }

  std::string name(const Buffer& buffer) {
    std::string result = names_.of(buffer.get(), buffer->name);
    if (declared_.insert(buffer).second) {
      std::string text = format("{} {}: {}[{}]", scope_name(buffer->scope), result,
                                buffer->type.name(), list(buffer->shape));
      if (!buffer->contiguous()) text += format(" strides ({})", list(buffer->strides));
      if (buffer->npu_memory != NpuMemory::None)
        text += format(" in {}", memory_name(buffer->npu_memory));
      if (buffer->base) text += " views " + name(buffer->base);
      declarations_ += text + "\n";
    }
    return result;
  }

  std::string str(const Expr& e) {
    return to_text(e, [&](const Expr& node) {
      if (node->op != Op::Var) return name(node->buffer);
      return names_.of(node.get(), node->name) +
             (node.type() == i32 ? "" : ":" + node.type().name());
    });
  }

  std::string binding(const Expr& var) { return "let " + str(var); }

  std::string list(const std::vector<Expr>& items) {
    std::string text;
    for (const Expr& item : items) text += (text.empty() ? "" : ", ") + str(item);
    return text;
  }

  std::string region(const Region& r) {
    const std::string corner = str(r.corner);
    return format("{} + ({})", corner, list(r.extents));
  }

  // Names are given in order of first use, so no call below takes two arguments that may give one.

  void print(const Let& s) {
    const std::string value = str(s.value);
    line(format("{} = {}", binding(s.var), value));
  }
  void print(const Allocate& s) { line("allocate " + name(s.buffer)); }
  void print(const Store& s) {
    const std::string target = str(s.target).substr(1);
    line(format("{} = {}", target, str(s.value)));
  }
  void print(const Call& s) {
    std::string text = format("{}({})", info(s.intrinsic).name, list(s.args));
    if (!s.text.empty()) text += format(" \"{}\"", s.text);
    if (s.read_only != 0) text += format(" reading {:#b}", s.read_only);
    if (s.intrinsic == Intrinsic::Mma || s.intrinsic == Intrinsic::Wgmma) {
      text += format(" n{} {} {} {}", s.matrix.n, s.matrix.a.name(), s.matrix.b.name(),
                     s.matrix.accumulator.name());
    }
    line(s.result.defined() ? format("{} = {}", binding(s.result), text) : text);
  }
  void print(const If& s) {
    nest("if " + str(s.condition), s.then_body);
    if (!s.else_body.empty()) nest("else", s.else_body);
  }
  void print(const For& s) {
    constexpr std::array kKinds{"serial",    "rolled", "unrolled", "vectorized",
                                "pipelined", "tiles",  "unordered"};
    const std::string var = str(s.var);
    nest(format("for {} in {}({}){}", var, kKinds[static_cast<size_t>(s.kind)], str(s.extent),
                s.stages > 0 ? format(", {} stages", s.stages) : ""),
         s.body);
  }
  void print(const While& s) { nest("while " + str(s.condition), s.body); }
  void print(const Jump& s) { line(s.leaves ? "break" : "continue"); }
  void print(const Role& s) {
    if (has_units_) return nest(s.threads == kCubeUnit ? "cube unit" : "vector units", s.body);
    nest(format("threads {} to {}", s.threads.begin, s.threads.end() - 1), s.body);
  }
  void print(const Share& s) { nest("share", s.body); }
  void print(const Parallel& s) {
    const std::string vars = list(s.vars);
    std::string header = format("for {} in parallel({})", vars, list(s.extents));
    if (s.is_tile_operation) header += ", on tiles";
    if (!s.allow_tma) header += ", no tma";
    constexpr std::array kCompletions{"",          ", async",    ", by tma", ", own async",
                                      ", own tma", ", own store"};
    constexpr std::array kEvictions{"", ", evict first", ", evict last"};
    header += kCompletions[static_cast<size_t>(s.completion)];
    header += kEvictions[static_cast<size_t>(s.eviction)];
    if (s.barrier.defined()) header += ", on " + str(s.barrier);
    if (s.multicast.defined()) header += ", to " + str(s.multicast);
    if (s.given) header += ", " + describe(*s.given);
    nest(header, s.body);
  }
  void print(const Gemm& s) {
    std::string text = s.async ? "async gemm " : "gemm ";
    text += region(s.a) + (s.transpose_a ? " transposed, " : ", ");
    text += region(s.b) + (s.transpose_b ? " transposed, " : ", ");
    text += region(s.c);
    line(format("{}, clear {}, policy {}", text, str(s.clear), static_cast<int>(s.policy)));
  }
  void print(const Reduce& s) {
    constexpr std::array kKinds{"sum", "max", "min", "abssum", "absmax", "and", "or", "xor"};
    const std::string source = name(s.source);
    line(format("{} = reduce {} of {} along {}{}{}", name(s.result),
                kKinds[static_cast<size_t>(s.kind)], source, s.axis, s.clear ? "" : ", onto itself",
                s.propagate_nan ? ", keeping NaN" : ""));
  }

  Names names_;
  std::set<Buffer> declared_;
  std::string declarations_;
  std::string text_;
  size_t depth_ = 0;
  bool has_units_ = false;
};

}  // namespace

std::string print(const Program& program) {
  Printer printer;
  printer.program(program);
  return printer.text();
}

std::string print(const Block& block) {
  Printer printer;
  printer.block(block);
  return printer.text();
}

}  // namespace tilewright
