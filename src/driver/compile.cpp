#include "tilewright/compile.h"

#include <atomic>
#include <map>
#include <mutex>

#include "cpu/processor.h"
#include "driver/account.h"
#include "driver/variant.h"
#include "support/check.h"

namespace tilewright {
namespace {

std::atomic<bool> is_forbidden = false;

}  // namespace

class CompiledKernel::Variants {
 public:
  Variants(const Program& program, const CompileOptions& options)
      : program_(program),
        library_folders_(options.library_folders),
        toolchain_(program, options),
        signature_(program, toolchain_.guards_of(program)),
        usual_(build(0)) {}

  DeviceId::Kind device_kind() const { return toolchain_.target.device_kind(); }
  const CompileReport& report() const { return usual_.report; }
  Origin origin() const { return {program_, toolchain_, signature_}; }

  void launch(std::span<const Argument> arguments, const LaunchOptions& options) {
    Arena arena;
    Invocation call = signature_.bind(arguments, device_kind(), options, arena);
    const GuardSet failed = signature_.failed_guards(call);
    if (failed != 0 && signature_.launches_nothing(call)) return;
    const Variant& variant = failed == 0 ? usual_ : without(failed, options.caller);
    run(variant.plan, *variant.module, Device::get(call.device), call, options, arena);
  }

  void prepare(std::span<const Argument> arguments) {
    Arena arena;
    const Invocation call = signature_.bind(arguments, device_kind(), {}, arena);
    const GuardSet failed = signature_.failed_guards(call);
    const Variant& variant = failed == 0 ? usual_ : without(failed, nullptr);
    const bool can_load = call.device.kind == DeviceId::Cuda
                              ? Device::cuda_count() > 0
                              : cpu::host_cpu().has(toolchain_.target.cpu.variant);
    if (can_load && !variant.plan.launches.empty())
      variant.module->resident_blocks(0, call.device, nullptr);
  }

  Account account(std::span<const Argument> arguments) const {
    return give_account(program_, arguments, toolchain_, library_folders_);
  }

 private:
  Variant build(GuardSet failed) const {
    if (is_forbidden) {
      throw CompileError(
          program_.loc,
          format("`{}` must be compiled{}, and compiling is forbidden", program_.name,
                 failed != 0 ? " again for unaligned, empty or overlapping tensors" : ""))
          .hint("make such a call, or precompile it, before `forbid_compiling`");
    }
    return build_variant(program_, signature_.symbols(), signature_.flags(failed), toolchain_);
  }

  const Variant* find(GuardSet failed) {
    const std::lock_guard lock(table_mutex_);
    const auto found = others_.find(failed);
    return found == others_.end() ? nullptr : &found->second;
  }

  /// A compile holds up only the calls that need a compile too.
  const Variant& without(GuardSet failed, Caller* caller) {
    if (const Variant* known = find(failed)) return *known;
    run_blocking(caller, [&] {
      const std::lock_guard compiling(compile_mutex_);
      if (find(failed) != nullptr) return;
      Variant variant = build(failed);
      const std::lock_guard lock(table_mutex_);
      others_.emplace(failed, std::move(variant));
    });
    return *find(failed);
  }

  const Program program_;
  const std::vector<std::string> library_folders_;
  const Toolchain toolchain_;
  const Signature signature_;
  const Variant usual_;
  std::mutex compile_mutex_;
  std::mutex table_mutex_;
  std::map<GuardSet, Variant> others_;
};

void CompiledKernel::launch(std::span<const Argument> arguments,
                            const LaunchOptions& options) const {
  variants_->launch(arguments, options);
}

void CompiledKernel::prepare(std::span<const Argument> arguments) const {
  variants_->prepare(arguments);
}

Explanation CompiledKernel::explain(std::span<const Argument> arguments) const {
  const Account account = variants_->account(arguments);
  return {to_text(account), to_html(account)};
}

Origin Origin::of(const CompiledKernel& kernel) { return kernel.variants_->origin(); }

DeviceId::Kind CompiledKernel::device_kind() const { return variants_->device_kind(); }

const CompileReport& CompiledKernel::report() const { return variants_->report(); }

CompiledKernel compile(const Program& program, const CompileOptions& options) {
  return CompiledKernel(std::make_shared<CompiledKernel::Variants>(program, options));
}

void forbid_compiling(bool forbidden) { is_forbidden = forbidden; }

}  // namespace tilewright
