#include "cpu/lower.h"

#include "cpu/block_order.h"
#include "cpu/caches.h"
#include "cpu/dots.h"
#include "cpu/fission.h"
#include "cpu/fragments.h"
#include "cpu/fuse.h"
#include "cpu/hoist.h"
#include "cpu/packing.h"
#include "cpu/reductions.h"
#include "cpu/scalars.h"
#include "cpu/tasks.h"
#include "cpu/transposes.h"
#include "cpu/vectors.h"
#include "cpu/warps.h"
#include "gpu/lower.h"
#include "passes/addresses.h"
#include "passes/arithmetic.h"
#include "passes/audit.h"
#include "passes/finish.h"
#include "passes/given_layouts.h"
#include "passes/portable_math.h"
#include "passes/roles.h"
#include "passes/simplify.h"
#include "passes/tile_rewrites.h"
#include "passes/units.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::cpu {
namespace {

constexpr int64_t kMostBytesOnStack = 1024;
constexpr int64_t kMostBlockBytes = int64_t{1} << 30;

Context context_for(const Launch& kernel, Program& program, const Facts& of_arguments) {
  return {.options = program.options,
          .top = entry_of(kernel, of_arguments),
          .threads = kernel.threads,
          .remarks = &program.remarks,
          .choices = &program.choices};
}

Block with_roles(const Launch& kernel, const Context& context) {
  const Block body = substitute(kernel.body, {{kernel.warp, kernel.thread / kWarpSize}});
  return find_waiting_roles(find_roles(remove_dead_code(simplify(body, context.top)), context),
                            context);
}

/// A gap of a few lines keeps arrays whose sizes are powers of two out of each other's cache sets.
void place_arrays(Launch& kernel) {
  std::set<Buffer> placed;
  any_node(kernel.body, [&](const Expr& e) {
    if (!is_access(e)) return false;
    const Buffer& owner = storage(e->buffer);
    const bool is_on_stack = owner->scope == Scope::Local &&
                             (owner->type.lanes > 1 || owner->bytes() <= kMostBytesOnStack);
    if (owner->scope == Scope::Global || is_on_stack || !placed.insert(owner).second) return false;
    kernel.shared.push_back({owner, kernel.shared_bytes});
    kernel.shared_bytes += round_up(owner->bytes(), kLineBytes) + 3 * kLineBytes;
    if (kernel.shared_bytes <= kMostBlockBytes) return false;
    throw CompileError(owner->loc.known() ? owner->loc : kernel.loc,
                       format("with `{}`, a block needs more than {} bytes of memory", owner->name,
                              kMostBlockBytes));
  });
  kernel.body = rewrite(kernel.body, [&](const Stmt& stmt) {
    const auto* allocate = stmt.as<Allocate>();
    const bool is_idle = allocate != nullptr && (allocate->buffer->scope != Scope::Local ||
                                                 placed.contains(allocate->buffer));
    return is_idle ? Replacement(Block{}) : std::nullopt;
  });
}

void lower_kernel(Launch& kernel, const Context& context, LayoutSource layouts,
                  const LowerOptions& options) {
  const auto then = [&](std::string_view pass, Block body) {
    kernel.body = std::move(body);
    if (options.observe) options.observe(pass, kernel);
  };
  const Block& body = kernel.body;
  const Aliasing aliasing{!options.failed_guards.empty() && options.failed_guards.back()};
  const auto tidy = [&] { then("simplify", remove_dead_code(simplify(body, context.top))); };

  then("find_roles", with_roles(kernel, context));
  walk(body, [&](const Stmt& stmt) {
    if (const auto* loop = stmt.as<Parallel>()) remark_on_plain_races(*loop, context);
  });
  then("merge_reducers", gather_reducers(merge_reducers(body, context), context));
  then("forward_epilogues", forward_epilogues(body, context));
  then("fold_clears", fold_clears(body, context));
  auto [separated, replicated] =
      kernel.is_npu ? Replicated{body} : replicate_fragments(kernel, context);
  then("replicate_fragments", std::move(separated));
  FragmentLayouts given;
  then("adopt_layouts", adopt_layouts(kernel, context, given));
  then("expand_reductions", expand_reductions(body));
  then("state_arithmetic", drop_gpu_forms(state_arithmetic(body, context.options.fast_math)));
  then("pack_gemms", pack_gemms(body, options.cpu));
  then("repeat_in_each_thread", repeat_in_each_thread(body, replicated, context));
  then("expand_instructions", expand_instructions(body, context));
  then("unpack", unpack(body));
  then("forward_stores", forward_stores(body, true));
  tidy();
  then("form_tasks", form_tasks(body, context));
  then("split_threads", split_threads(body, context, layouts));
  tidy();
  then("find_transposes", find_transposes(body, options.cpu));
  then("fuse_loops", fuse_loops(body, aliasing));
  then("hold_decoded", forward_stores(hold_decoded(body, options.cpu), false));
  then("add_offsets", add_offsets(remove_dead_code(body)));
  tidy();
  then("guard_accesses", expand_atomics(guard_accesses(body, context.top, true)));
  then("expand_portable_math", expand_portable_math(body));
  then("prefetch_tiles", prefetch_tiles(adapt_prefetches(flatten_accesses(body)), options.cpu));
  then("vectorize", vectorize(body, context.top, options.cpu, aliasing));
  then("split_dots", split_dots(body, options.cpu));
  then("stream_tensors", stream_tensors(body, options.cpu));
  then("expand_micro_kernels", expand_micro_kernels(body, options.cpu));
  then("hoist_invariants", hoist_invariants(body));
  place_arrays(kernel);
  collect_arguments(kernel);
}

}  // namespace

std::optional<Remark> find_obstacle(const Program& program) {
  Program scratch = program;
  for (Launch& kernel : scratch.kernels) {
    if (kernel.is_npu) continue;
    kernel.body =
        with_roles(kernel, context_for(kernel, scratch, facts_of_arguments(program, {}, {})));
    if (auto found = find_obstacle(kernel)) return found;
  }
  return std::nullopt;
}

Program lower(const Program& program, const LowerOptions& options) {
  Program lowered = program;
  const Facts of_arguments =
      facts_of_arguments(program, cpu_guards(program), options.failed_guards);
  for (size_t i = 0; Launch & kernel : lowered.kernels) {
    std::optional<FragmentLayouts> known;
    const auto layouts = [&]() -> const FragmentLayouts& {
      return known ? *known : known.emplace(layouts_on_gpu(program, program.kernels[i]));
    };
    if (kernel.is_npu) {
      separate_units(kernel, {}, context_for(kernel, lowered, of_arguments));
      keep_block_order(kernel, context_for(kernel, lowered, of_arguments));
    }
    lower_kernel(kernel, context_for(kernel, lowered, of_arguments), layouts, options);
    ++i;
  }
  return lowered;
}

}  // namespace tilewright::cpu
