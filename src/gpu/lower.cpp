#include "gpu/lower.h"

#include "gpu/block_buffers.h"
#include "gpu/lowering.h"
#include "gpu/order_tiles.h"
#include "gpu/overlap_gemms.h"
#include "gpu/own_protocols.h"
#include "gpu/pipelines.h"
#include "gpu/plan_gemms.h"
#include "gpu/shared_memory.h"
#include "gpu/sink_waits.h"
#include "gpu/vectorize.h"
#include "gpu/widen_block.h"
#include "ir/verify.h"
#include "passes/addresses.h"
#include "passes/arithmetic.h"
#include "passes/finish.h"
#include "passes/given_layouts.h"
#include "passes/infer_layouts.h"
#include "passes/insert_barriers.h"
#include "passes/narrow_tiles.h"
#include "passes/portable_math.h"
#include "passes/roles.h"
#include "passes/simplify.h"
#include "passes/tile_rewrites.h"
#include "passes/units.h"
#include "support/check.h"

namespace tilewright {
namespace {

constexpr UnitThreads kUnitThreads{.cube = 2 * kWarpgroupSize, .vector = kWarpgroupSize};
/// The shared memory that is at first left to lowering, in a launch for an NPU.
constexpr int64_t kReservedBytes = 8 << 10;

/// What a kernel may give up in order to fit shared memory.
struct Thrift {
  bool stage_epilogues = true;
  int most_stages = INT32_MAX;
};

int most_stages(const Block& body) {
  int most = 1;
  walk(body, [&](const Stmt& stmt) {
    most = std::max(most, stmt.as<For>() != nullptr ? stmt.as<For>()->stages : 1);
  });
  return most;
}

Block limit_stages(const Block& body, int most, const Context& context) {
  return rewrite(body, [&](const Stmt& stmt) -> Replacement {
    if (stmt.as<For>() == nullptr || stmt.as<For>()->stages <= most) return std::nullopt;
    For loop = *stmt.as<For>();
    context.remark(stmt.loc(), format("shared memory holds {} of this pipeline's {} stages", most,
                                      loop.stages));
    context.choose(stmt.loc(), Form::FewerStages);
    loop.stages = most;
    return Block{{std::move(loop), stmt.loc()}};
  });
}

Block expand_lookups(const Block& body) {
  return rewrite_exprs(
      body, [](const Expr& e) { return e->op == Op::LookUpBytes ? by_permutations(e) : e; });
}

/// The forms that are one instruction each.
void note_instructions(const Block& body, const Context& context) {
  static constexpr std::pair<Intrinsic, Form> kInstructions[] = {
      {Intrinsic::Mma, Form::Mma},
      {Intrinsic::TmaLoad, Form::TmaLoad},
      {Intrinsic::TmaMulticast, Form::TmaLoad},
      {Intrinsic::TmaStore, Form::TmaStore},
      {Intrinsic::CopyAsync, Form::AsyncCopy},
      {Intrinsic::LoadMatrix, Form::LoadMatrix},
      {Intrinsic::StoreMatrix, Form::StoreMatrix},
      {Intrinsic::Move, Form::VectorAccess},
      {Intrinsic::AtomicAddVector, Form::VectorAtomic}};
  walk(body, [&](const Stmt& stmt) {
    for (const auto& [intrinsic, form] : kInstructions) {
      if (is_call(stmt, intrinsic)) context.choose(stmt.loc(), form);
    }
  });
}

/// One attempt at everything up to the placing of shared memory, which may show that there must be
/// another.
class Attempt {
 public:
  Attempt(Launch kernel, Context& context, const Facts& of_arguments, Thrift thrift,
          const LowerOptions& options)
      : kernel_(std::move(kernel)),
        context_(context),
        of_arguments_(of_arguments),
        thrift_(thrift),
        options_(options) {}

  const FragmentLayouts& settle_layouts() {
    context_.top = entry_of(kernel_, of_arguments_);
    tidy();
    then("find_roles", find_roles(limit_stages(body_, thrift_.most_stages, context_), context_));
    fit_instructions(kernel_, context_);
    context_.by_hand |= is_scheduled_by_hand(kernel_);
    then("gather_reducers", gather_reducers(body_, context_));
    then("forward_epilogues", forward_epilogues(body_, context_));
    then("narrow_tiles", narrow_tiles(body_, context_));
    then("fold_clears", fold_clears(body_, context_));
    then("house_fragments", house_fragments(kernel_, context_, layouts_));
    then("adopt_layouts", adopt_layouts(kernel_, context_, layouts_));
    then("isolate_reductions", isolate_reductions(body_));
    then("plan_gemms", plan_gemms(kernel_, context_, layouts_));
    tidy();

    const bool counts_own_groups = counts_copy_groups(body_);
    stages_epilogues_ = thrift_.stage_epilogues && context_.gpu.is_hopper() &&
                        context_.options.tma && contains<Gemm>(body_);
    const bool has_producer =
        wants_producer(body_, find_streams(body_, Loader::Producer, context_), context_);
    if (!context_.fixed_grid) order_tiles(kernel_, has_producer && contains<Gemm>(body_), context_);
    context_.top = entry_of(kernel_, of_arguments_);
    done("order_tiles");
    if (has_producer) {
      spare_registers_ = specialize_warps(kernel_, find_streams(body_, Loader::Producer, context_),
                                          stages_epilogues_ ? 128 * kernel_.threads : 0, context_);
      context_.top = entry_of(kernel_, of_arguments_);
      done("specialize_warps");
    }
    if (!counts_own_groups) then("rotate_pipelines", rotate_pipelines(body_, context_));
    then("infer_layouts", infer_layouts(remove_dead_code(body_), context_, layouts_));
    if (options_.observe_layouts) options_.observe_layouts(kernel_, layouts_);
    return layouts_;
  }

  Launch lower_and_place() && {
    settle_layouts();
    if (spare_registers_ >= 0) then("overlap_gemms", overlap_gemms(body_, context_));
    then("sink_waits", sink_waits(body_));
    lower_collectives(kernel_, context_, layouts_, stages_epilogues_);
    done("lower_collectives");
    then("state_arithmetic", state_arithmetic(body_, context_.options.fast_math));
    then("expand_lookups", expand_lookups(body_));
    then("add_offsets", add_offsets(body_));
    tidy();
    then("vectorize", vectorize(body_, context_));
    tidy();
    allocate_shared(kernel_, context_);
    return std::move(kernel_);
  }

 private:
  void done(std::string_view pass) const {
    if (options_.verify) verify(kernel_, pass);
    if (options_.observe) options_.observe(pass, kernel_);
  }
  void then(std::string_view pass, Block body) {
    kernel_.body = std::move(body);
    done(pass);
  }
  void tidy() { then("simplify", remove_dead_code(simplify(body_, context_.top))); }

  Launch kernel_;
  const Block& body_ = kernel_.body;
  Context& context_;
  const Facts& of_arguments_;
  Thrift thrift_;
  const LowerOptions& options_;
  FragmentLayouts layouts_;
  bool stages_epilogues_ = false;
  int64_t spare_registers_ = -1;
};

/// Fills in what the context says of the kernel.
void note_kernel(const Launch& kernel, Context& context) {
  context.warp = kernel.warp;
  context.threads = kernel.threads;
  context.written = effects(kernel.body).writes;
}

/// The kernel before a dependent one may still be writing, and an address may lead anywhere.
std::set<Buffer> unchanging_tensors(const Launch& kernel, const Context& context) {
  if (kernel.dependent || std::ranges::any_of(context.written, &BufferNode::is_addressed))
    return {};
  std::set<Buffer> found(kernel.tensors.begin(), kernel.tensors.end());
  std::erase_if(found, [&](const Buffer& tensor) { return !context.is_constant(tensor); });
  return found;
}

/// Lowers it up to the placing of shared memory, of which it may still need too much.
Launch fit_kernel(Launch tiled, Context& context, const Facts& of_arguments,
                  const LowerOptions& options) {
  if (!context.by_hand) widen_block(tiled, context);
  note_kernel(tiled, context);
  const size_t earlier_remarks = context.remarks->size();
  const size_t earlier_choices = context.choices->size();
  for (Thrift thrift; true;) {
    Launch kernel = Attempt(tiled, context, of_arguments, thrift, options).lower_and_place();
    if (kernel.shared_bytes <= context.gpu.shared_bytes()) return kernel;
    const int stages = std::min(thrift.most_stages, most_stages(tiled.body));
    const bool can_unstage = thrift.stage_epilogues && context.gpu.is_hopper();
    if (!can_unstage && stages == 1) return kernel;
    thrift = can_unstage ? Thrift{false, stages} : Thrift{true, std::min(stages - 1, 16)};
    context.remarks->resize(earlier_remarks);
    context.choices->resize(earlier_choices);
  }
}

/// Lowering needs shared memory of its own, so the block's buffers may have to make do with less.
Launch fit_npu_kernel(Launch units, Program& program, Context& context, const Facts& of_arguments,
                      const LowerOptions& options) {
  context.options.implicit_barriers = true;
  context.top = entry_of(units, of_arguments);
  separate_units(units, kUnitThreads, context);
  context.by_hand = units.units.size() > 1;
  const size_t earlier_remarks = context.remarks->size();
  const size_t earlier_workspaces = program.workspaces.size();
  for (int64_t room = context.gpu.shared_bytes() - kReservedBytes; true;
       room -= 8 * kReservedBytes) {
    Launch kernel = fit_kernel(house_block_buffers(units, room, program.workspaces, context),
                               context, of_arguments, options);
    if (kernel.shared_bytes <= context.gpu.shared_bytes() || room <= 0) return kernel;
    context.remarks->resize(earlier_remarks);
    program.workspaces.resize(earlier_workspaces);
  }
}

Launch lower_kernel(const Launch& tiled, Program& program, Context context,
                    const Facts& of_arguments, const LowerOptions& options) {
  Launch kernel = tiled.is_npu ? fit_npu_kernel(tiled, program, context, of_arguments, options)
                               : fit_kernel(tiled, context, of_arguments, options);
  if (kernel.shared_bytes > context.gpu.shared_bytes()) report_too_much_shared(kernel, context);
  kernel.body = insert_barriers(kernel, context);
  kernel.body = guard_accesses(kernel.body, context.top);
  if (options.portable_math || context.options.portable_math)
    kernel.body = expand_portable_math(kernel.body);
  kernel.body = use_up_facts(choose_unrolling(kernel.body), context.top);
  collect_arguments(kernel);
  kernel.unchanging = unchanging_tensors(kernel, context);
  note_instructions(kernel.body, context);
  if (options.verify) verify(kernel, "finish");
  if (options.observe) options.observe("finish", kernel);
  return kernel;
}

}  // namespace

Program lower_for_gpu(const Program& program, const LowerOptions& options) {
  Program lowered = program;
  Context context{.gpu = options.gpu,
                  .options = program.options,
                  .audits = options.audits,
                  .remarks = &lowered.remarks,
                  .choices = &lowered.choices};
  const std::vector<Guard> wishes = guards(program);
  const Facts of_arguments = facts_of_arguments(program, wishes, options.failed_guards);
  for (size_t i = 0; i < options.failed_guards.size(); ++i) {
    if (!options.failed_guards[i]) continue;
    (wishes[i].wish == Guard::Apart ? context.overlapped : context.misaligned)
        .insert(wishes[i].tensor);
  }
  for (Launch& kernel : lowered.kernels) {
    context.by_hand = sees_geometry(kernel, program.foreign_source);
    context.fixed_grid = context.by_hand || kernel.cluster_size() > 1;
    kernel = lower_kernel(kernel, lowered, context, of_arguments, options);
  }
  return lowered;
}

FragmentLayouts layouts_on_gpu(const Program& program, const Launch& kernel) {
  std::vector<Remark> remarks;
  std::vector<Choice> choices;
  Context context{
      .options = program.options, .audits = true, .remarks = &remarks, .choices = &choices};
  note_kernel(kernel, context);
  const Facts of_arguments = facts_of_arguments(program, guards(program), {});
  return Attempt(kernel, context, of_arguments, {}, {}).settle_layouts();
}

}  // namespace tilewright
