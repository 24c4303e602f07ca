#include "driver/mutants.h"

#include "ir/walk.h"

namespace tilewright {
namespace {

bool synchronises(const Stmt& stmt) {
  using enum Intrinsic;
  static constexpr Intrinsic kAll[] = {Barrier,    SyncWarp,        BarrierWait, CopyWait,
                                       WgmmaWait,  TmaWaitRead,     TmaWait,     FenceProxy,
                                       WgmmaFence, FenceBarrierInit};
  return std::ranges::any_of(kAll, [&](Intrinsic one) { return is_call(stmt, one); });
}

}  // namespace

std::vector<Mutant> try_mutants(const Program& program, Gpu gpu,
                                std::span<const Argument> arguments) {
  Rehearsal rehearsal(program, arguments);
  const Program lowered = lower_for_gpu(program, rehearsal.lower_options(gpu));
  rehearsal.run(lowered, gpu);
  std::vector<Mutant> mutants;
  while (true) {
    Program lacking = lowered;
    size_t seen = 0;
    const size_t victim = mutants.size();
    for (Launch& kernel : lacking.kernels) {
      kernel.body = rewrite(kernel.body, [&](const Stmt& stmt) -> Replacement {
        if (!synchronises(stmt) || seen++ != victim) return std::nullopt;
        mutants.push_back({stmt.loc(), std::string(info(stmt.as<Call>()->intrinsic).name)});
        return Block{};
      });
    }
    if (mutants.size() == victim) return mutants;
    try {
      rehearsal.run(lacking, gpu);
    } catch (const CheckError& finding) {
      mutants.back().finding = finding.kind();
    }
  }
}

}  // namespace tilewright
