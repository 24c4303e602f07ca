#include "cuda/printer.h"

#include "cuda/descriptors.h"
#include "cuda/instructions.h"
#include "ir/walk.h"
#include "support/check.h"

namespace tilewright {
namespace {

class KernelPrinter {
 public:
  KernelPrinter(Launch kernel, Prelude& prelude)
      : kernel_(std::move(kernel)), prelude_(prelude), values_(kernel_, prelude) {}

  std::string print() && {
    const std::string bounds = kernel_.min_blocks > 0
                                   ? format("{}, {}", kernel_.threads, kernel_.min_blocks)
                                   : format("{}", kernel_.threads);
    text_ = format("\nextern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n", bounds,
                   kernel_.name, parameters());
    open();
    block(kernel_.body);
    return text_ + "}\n";
  }

 private:
  std::string parameters() {
    std::string text;
    const auto add = [&](const std::string& parameter) {
      text += (text.empty() ? "\n    " : ",\n    ") + parameter;
    };
    for (const TensorMap& map : kernel_.tensor_maps) {
      maps_.push_back(values_.fresh(map.tensor->name + "_map"));
      add(format("const __grid_constant__ {} {}", prelude_.use("TensorMap"), maps_.back()));
    }
    const Effects touched = effects(kernel_.body);
    for (const Buffer& tensor : kernel_.tensors) {
      // With `__restrict__`, an access may move across any barrier or wait.
      add(format("{}{}* {}{}", touched.writes.contains(tensor) ? "" : "const ",
                 c_type(tensor->type), kernel_.unchanging.contains(tensor) ? "__restrict__ " : "",
                 values_.declare(tensor)));
    }
    for (const Expr& scalar : kernel_.scalars)
      add(format("const {} {}", c_type(scalar.type()), values_.declare(scalar)));
    return text;
  }

  void open() {
    // A value that has been through a shuffle is known to be the same in all of a warp's lanes.
    const auto uniform = [&](const std::string& value) {
      return kernel_.threads % kWarpSize == 0 ? format("::__shfl_sync(~0u, {}, 0)", value) : value;
    };
    const std::string thread = values_.declare(kernel_.thread);
    line(format("const int {} = threadIdx.x;", thread));
    const bool has_warp_roles = any_stmt(kernel_.body, [](const Stmt& s) {
      return s.as<Role>() != nullptr && s.as<Role>()->threads.whole(kWarpSize);
    });
    if (has_warp_roles || uses(kernel_.body, kernel_.warp)) {
      line(format("const int {} = {};", values_.declare(kernel_.warp), uniform(thread + " >> 5")));
    }
    for (size_t i = 0; i < kernel_.block.size(); ++i) {
      line(format("const int {} = blockIdx.{};", values_.declare(kernel_.block[i]), "xyz"[i]));
    }
    if (kernel_.shared.empty()) return;
    line("extern __shared__ __align__(1024) u8 shared_memory[];");
    const std::string base = "u32(::__cvta_generic_to_shared(shared_memory))";
    // Unless the address is opaque, ptxas reads a slow special register for it in every loop.
    const bool hides = calls(kernel_.body, Intrinsic::Wgmma);
    line(format("const u32 shared_base = {};", hides ? uniform(base) : base));
    const char* start = hides ? "(u8*)::__cvta_shared_to_generic(shared_base)" : "shared_memory";
    for (const Placement& placement : kernel_.shared) {
      const std::string_view type = c_type(placement.buffer->type);
      line(format("{0}* const {1} = ({0}*)({2} + {3});", type, values_.declare(placement.buffer),
                  start, placement.offset_bytes));
    }
    for (const auto& [base, value] : hoist_descriptors(kernel_))
      line(format("const int {} = {};", values_.declare(base), uniform(values_(value))));
  }

  void line(const std::string& content) { text_ += std::string(2 * depth_, ' ') + content + "\n"; }

  void nest(const std::string& header, const Block& body, bool closes = true) {
    line(header + " {");
    ++depth_;
    block(body);
    --depth_;
    if (closes) line("}");
  }

  void block(const Block& body) {
    for (auto stmt = body.begin(); stmt != body.end();) {
      if (stmt->as<Role>() != nullptr) {
        stmt += roles({stmt, body.end()});
      } else if (is_call(*stmt, Intrinsic::RereadThread)) {
        const Expr thread = make_var("thread");
        const std::string name = values_.declare(thread);
        line(format(R"(int {0}; asm volatile("mov.u32 %0, %%tid.x;" : "=r"({0}));)", name));
        return block(substitute(Block(stmt + 1, body.end()), {{kernel_.thread, thread}}));
      } else {
        std::visit([&](const auto& s) { print(s); }, (*stmt++)->kind);
      }
    }
  }

  /// Prints the first roles that have no thread in common, and gives their number. ptxas gives each
  /// its own register budget only if they are the sides of one branch.
  ptrdiff_t roles(std::span<const Stmt> rest) {
    std::vector<const Role*> sides;
    int covered = 0;
    for (const Stmt& stmt : rest) {
      const auto* role = stmt.as<Role>();
      const auto meets = [&](const Role* other) {
        return other->threads.begin < role->threads.end() &&
               role->threads.begin < other->threads.end();
      };
      if (role == nullptr || std::ranges::any_of(sides, meets)) break;
      sides.push_back(role);
      covered += role->threads.count;
    }
    for (const Role* role : sides) {
      const bool is_first = role == sides.front();
      const bool is_last = role == sides.back();
      const bool is_rest = !is_first && is_last && covered == kernel_.threads;
      nest(is_rest ? "} else" : format("{}if ({})", is_first ? "" : "} else ", condition(*role)),
           role->body, is_last);
    }
    return std::ssize(sides);
  }

  std::string condition(const Role& role) {
    const int unit = role.threads.whole(kWarpSize) ? kWarpSize : 1;
    const Expr& index = unit == 1 ? kernel_.thread : kernel_.warp;
    const Expr from = role.threads.begin == 0 ? Expr(true) : index >= role.threads.begin / unit;
    return values_(
        from &&
        (role.threads.end() == kernel_.threads ? Expr(true) : index < role.threads.end() / unit));
  }

  void bind(const Expr& var, const std::string& value) {
    line(format("const {} {} = {};", c_type(var.type()), values_.declare(var), value));
  }

  void print(const Let& s) { bind(s.var, values_(s.value)); }
  void print(const Allocate& s) { line(values_.allocation(s.buffer) + ";"); }
  void print(const Store& s) {
    line(values_.store(s.target, s.value.type(), values_(s.value)) + ";");
  }
  void print(const Call& s) {
    const std::string text = print_call(s, values_, prelude_, maps_);
    if (!text.empty()) s.result.defined() ? bind(s.result, text) : line(text + ";");
  }
  void print(const If& s) {
    nest(format("if ({})", values_(s.condition)), s.then_body, s.else_body.empty());
    if (!s.else_body.empty()) nest("} else", s.else_body);
  }
  void print(const For& s) {
    std::string extent = values_(s.extent);
    const std::string_view type = c_type(s.var.type());
    if (s.extent->op > Op::Var)
      line(format("const {} {} = {};", type, extent = values_.fresh("trips"), values_(s.extent)));
    if (s.kind != LoopKind::Serial)
      line(s.kind == LoopKind::Unrolled ? "#pragma unroll" : "#pragma unroll 1");
    nest(format("for ({0} {1} = 0; {1} < {2}; ++{1})", type, values_.declare(s.var), extent),
         s.body);
  }
  void print(const While& s) { nest(format("while ({})", values_(s.condition)), s.body); }
  void print(const Jump& s) { line(s.leaves ? "break;" : "continue;"); }
  void print(const Share& s) { block(s.body); }
  template <class Collective>
  void print(const Collective& /*unused*/) {
    internal_error("a collective operation was not lowered");
  }

  Launch kernel_;
  Prelude& prelude_;
  Values values_;
  std::vector<std::string> maps_;
  std::string text_;
  size_t depth_ = 1;
};

}  // namespace

std::string print_cuda(const Program& lowered, Gpu gpu) {
  const auto is_foreign = [](const Launch& k) { return calls(k.body, Intrinsic::Foreign); };
  Prelude prelude(gpu,
                  std::ranges::any_of(lowered.kernels, is_foreign) ? lowered.foreign_source : "");
  std::string kernels;
  for (const Launch& kernel : lowered.kernels) kernels += KernelPrinter(kernel, prelude).print();
  return prelude.text() + kernels;
}

}  // namespace tilewright
