#include "sim/registers.h"

#include "support/check.h"

namespace tilewright::sim {
namespace {

std::span<RegisterUse> uses_of(Warp& warp, int64_t first, const Access& access) {
  return std::span(warp.register_uses).subspan(first, (access.bits + 31) / 32);
}

bool is_lent(const Warp& warp, const RegisterUse& use) {
  return use.gemm.time > warp.gemms.awaited();
}

void report_lent(const Warp& warp, const Access& access, std::string_view how,
                 const RegisterUse& use) {
  if (!warp.wants(Check::Async)) return;
  const std::string message = format("`{}` is {} while an asynchronous gemm may still {} it",
                                     access.buffer->name, how, use.columns > 0 ? "write" : "read");
  warp.grid.policy.report(Check::Async,
                          warp.finding(Check::Async, first_lane(warp.active), message)
                              .note(warp.code.loc(use.gemm.site), "the gemm starts here"));
}

}  // namespace

void touch_registers(Warp& warp, const Access& access, int64_t position, bool writes) {
  if (!access.meets_wgmma) return;
  for (RegisterUse& use : uses_of(warp, access.base + position / 32, access)) {
    if (is_lent(warp, use) && (writes || use.columns > 0))
      report_lent(warp, access, writes ? "written" : "read", use);
    (writes ? use.written_after : use.read_after) = warp.gemm_fences;
  }
}

void lend_registers(Warp& warp, const Access& access, const Register* first, int columns) {
  for (RegisterUse& use : uses_of(warp, first - warp.file, access)) {
    if (is_lent(warp, use) && use.columns != columns)
      report_lent(warp, access, "used by a gemm of another shape", use);
    if (use.written_after == warp.gemm_fences ||
        (columns > 0 && use.read_after == warp.gemm_fences)) {
      warp.report(Check::Fence, 0,
                  format("a gemm uses `{}`, with no `wgmma.fence` since the thread itself did",
                         access.buffer->name));
    }
    use.gemm = stamp(warp, Unit::Gemm, 1);
    use.columns = columns;
  }
}

void set_register_budget(Warp& warp, int budget, bool grows) {
  warp.require_full("a change of the register budget");
  if (budget < 24 || budget > 256 || budget % 8 != 0) {
    throw Fault(Check::Registers,
                format("a budget is a multiple of 8 from 24 to 256, not {}", budget));
  }
  if (kLanes * (warp.index / 4 + 1) * 4 > warp.code.threads) {
    throw Fault(Check::Registers, "only a whole warpgroup can change its budget");
  }
  const int more = budget - warp.register_budget;
  if (grows ? more < 0 : more > 0) {
    throw Fault(Check::Registers, format("a thread with {} registers cannot {} to {}",
                                         warp.register_budget, grows ? "grow" : "shrink", budget));
  }
  if (more > warp.block.spare_registers) {
    warp.wait = {Wait::Registers, static_cast<uint32_t>(budget)};
    return;
  }
  warp.block.spare_registers -= more;
  warp.register_budget = budget;
}

}  // namespace tilewright::sim
