#include "gpu/lower.h"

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
#include "support/check.h"

namespace tilewright {
namespace {

/// What a kernel may give up in order to fit shared memory.
struct Thrift {
  bool stage_epilogues = true;
  int most_stages = INT32_MAX;
};

/// The place at the start of `kernel`, given what is known of the arguments.
Place entry_of(const Launch& kernel, const Facts& of_arguments) {
  Place place{of_arguments, kernel.thread, {0, kernel.threads}};
  place.facts.add_range(kernel.thread, kernel.threads);
  place.facts.add_range(kernel.warp, (kernel.threads + kWarpSize - 1) / kWarpSize);
  if (kernel.resident.defined()) place.facts.assume(kernel.resident > 0);
  for (size_t i = 0; i < kernel.grid.size(); ++i)
    place.facts.add_range(kernel.block[i], kernel.grid[i]);
  return place;
}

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

/// Everything up to the placing of shared memory, which may show that it must be done again.
Launch lower_and_place(Launch kernel, Context& context, const Facts& of_arguments, Thrift thrift,
                       const LowerOptions& options) {
  const auto done = [&](std::string_view pass) {
    if (options.verify) verify(kernel, pass);
    if (options.observe) options.observe(pass, kernel);
  };
  const auto then = [&](std::string_view pass, Block body) {
    kernel.body = std::move(body);
    done(pass);
  };
  const auto tidy = [&] { then("simplify", remove_dead_code(simplify(kernel.body, context.top))); };
  const Block& body = kernel.body;
  FragmentLayouts layouts;

  context.top = entry_of(kernel, of_arguments);
  tidy();
  then("find_roles", find_roles(limit_stages(body, thrift.most_stages, context), context));
  fit_instructions(kernel, context);
  context.by_hand |= is_scheduled_by_hand(kernel);
  then("gather_reducers", gather_reducers(body, context));
  then("forward_epilogues", forward_epilogues(body, context));
  then("narrow_tiles", narrow_tiles(body, context));
  then("fold_clears", fold_clears(body, context));
  then("house_fragments", house_fragments(kernel, context, layouts));
  then("adopt_layouts", adopt_layouts(kernel, context, layouts));
  then("isolate_reductions", isolate_reductions(body));
  then("plan_gemms", plan_gemms(kernel, context, layouts));
  tidy();

  const bool counts_own_groups = counts_copy_groups(body);
  const bool stages_epilogues = thrift.stage_epilogues && context.gpu.is_hopper() &&
                                context.options.tma && contains<Gemm>(body);
  const bool has_producer =
      wants_producer(body, find_streams(body, Loader::Producer, context), context);
  if (!context.fixed_grid) order_tiles(kernel, has_producer && contains<Gemm>(body), context);
  context.top = entry_of(kernel, of_arguments);
  done("order_tiles");
  int64_t spare_registers = -1;
  if (has_producer) {
    spare_registers = specialize_warps(kernel, find_streams(body, Loader::Producer, context),
                                       stages_epilogues ? 128 * kernel.threads : 0, context);
    context.top = entry_of(kernel, of_arguments);
    done("specialize_warps");
  }
  if (!counts_own_groups) then("rotate_pipelines", rotate_pipelines(body, context));
  then("infer_layouts", infer_layouts(remove_dead_code(body), context, layouts));
  if (options.observe_layouts) options.observe_layouts(kernel, layouts);
  if (spare_registers >= 0) then("overlap_gemms", overlap_gemms(body, context));
  then("sink_waits", sink_waits(body));

  lower_collectives(kernel, context, layouts, stages_epilogues);
  done("lower_collectives");
  then("state_arithmetic", state_arithmetic(body, context.options.fast_math));
  then("add_offsets", add_offsets(body));
  tidy();
  then("vectorize", vectorize(body, context));
  tidy();
  allocate_shared(kernel, context);
  return kernel;
}

Launch lower_kernel(Launch tiled, Context context, const Facts& of_arguments,
                    const LowerOptions& options) {
  if (!context.by_hand) widen_block(tiled, context);
  context.warp = tiled.warp;
  context.threads = tiled.threads;
  context.written = effects(tiled.body).writes;
  const size_t earlier_remarks = context.remarks->size();
  const size_t earlier_choices = context.choices->size();
  Launch kernel;
  for (Thrift thrift; true;) {
    kernel = lower_and_place(tiled, context, of_arguments, thrift, options);
    if (kernel.shared_bytes <= context.gpu.shared_bytes()) break;
    const int stages = std::min(thrift.most_stages, most_stages(tiled.body));
    const bool can_unstage = thrift.stage_epilogues && context.gpu.is_hopper();
    if (!can_unstage && stages == 1) report_too_much_shared(kernel, context);
    thrift = can_unstage ? Thrift{false, stages} : Thrift{true, std::min(stages - 1, 16)};
    context.remarks->resize(earlier_remarks);
    context.choices->resize(earlier_choices);
  }
  kernel.body = insert_barriers(kernel, context);
  kernel.body = guard_accesses(kernel.body, context.top);
  if (options.portable_math) kernel.body = expand_portable_math(kernel.body);
  kernel.body = use_up_facts(choose_unrolling(kernel.body), context.top);
  collect_arguments(kernel);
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
  Facts of_arguments;
  for (const Parameter& parameter : program.parameters) {
    if (!parameter.read && !parameter.written) continue;
    for (const Expr& extent : parameter.tensor->shape) of_arguments.assume(extent >= 0);
  }
  const std::vector<Guard> wishes = guards(program);
  for (size_t i = 0; i < wishes.size(); ++i) {
    if (i < options.failed_guards.size() && options.failed_guards[i]) {
      context.misaligned.insert(wishes[i].tensor);
    } else {
      of_arguments.assume(wishes[i].condition);
    }
  }
  for (const Requirement& requirement : program.requirements)
    of_arguments.assume(requirement.condition);
  for (Launch& kernel : lowered.kernels) {
    context.by_hand = sees_geometry(kernel, program.foreign_source);
    context.fixed_grid = context.by_hand || kernel.cluster_size() > 1;
    kernel = lower_kernel(kernel, context, of_arguments, options);
  }
  return lowered;
}

}  // namespace tilewright
