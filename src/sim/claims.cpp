#include "sim/claims.h"

#include <fmt/ranges.h>

#include "sim/machine.h"
#include "support/check.h"

namespace tilewright::sim {
namespace {

/// By `Claim`.
constexpr std::array<std::string_view, 4> kVerbs{"reads", "updates", "writes", "writes"};

bool clash(Claim a, uint64_t a_value, Claim b, uint64_t b_value) {
  if (a == Claim::Write && b == Claim::Write) return a_value != b_value;
  return a != b && (a < Claim::Write || b < Claim::Write);
}

std::string name_iteration(const Warp& warp, int lane, const ClaimOperands& loop, int64_t number) {
  std::vector<int64_t> index(loop.extents.size());
  for (size_t d = index.size(); d-- > 0;) {
    const int64_t extent = warp.integer(loop.extents[d], lane);
    index[d] = number % extent;
    number /= extent;
  }
  return format("iteration ({})", fmt::join(index, ", "));
}

}  // namespace

void Claims::add(Warp& warp, const ClaimOperands& operands) {
  if (!warp.grid.policy.is_on(Check::Race)) return;
  auto& entries = runs_[{operands.loop, runs_ended_[{operands.loop, warp.index}]}].entries;
  for_each_lane(warp.active & ~warp.undefined(operands.position), [&](int lane) {
    const bool is_unknown =
        operands.kind == Claim::Write && has(warp.undefined(operands.value), lane);
    const Entry entry{operands.storage,
                      warp.integer(operands.iteration, lane),
                      warp.bits(operands.value, lane),
                      warp.site(),
                      static_cast<uint16_t>(kLanes * warp.index + lane),
                      is_unknown ? Claim::WriteOfUnknown : operands.kind};
    const int64_t position = warp.integer(operands.position, lane);
    int alike = 0;
    for (auto [at, end] = entries.equal_range(position); at != end; ++at) {
      const Entry& other = at->second;
      if (other.storage != entry.storage) continue;
      if (other.kind == entry.kind) alike += other.iteration == entry.iteration ? 2 : 1;
      if (other.iteration != entry.iteration &&
          clash(other.kind, other.value, entry.kind, entry.value))
        report(warp, lane, operands, other);
    }
    if (alike < 2) entries.emplace(position, entry);
  });
}

void Claims::end(const Warp& warp, int64_t loop, int warps) {
  const std::pair key(loop, runs_ended_[{loop, warp.index}]++);
  if (++runs_[key].ended_warps == warps) runs_.erase(key);
}

void Claims::report(const Warp& warp, int lane, const ClaimOperands& operands, const Entry& other) {
  if (!warp.wants(Check::Race)) return;
  std::vector<int64_t> index;
  for (const Value i : operands.indices) index.push_back(warp.integer(i, lane));
  const std::string theirs = name_iteration(warp, lane, operands, other.iteration);
  const std::string_view does = kVerbs[static_cast<size_t>(other.kind)];
  const std::string message =
      format("{} of a parallel loop {} `{}[{}]`, which {} {}",
             name_iteration(warp, lane, operands, warp.integer(operands.iteration, lane)),
             kVerbs[static_cast<size_t>(operands.kind)], operands.buffer, fmt::join(index, ", "),
             theirs, does);
  warp.grid.policy.report(
      Check::Race,
      warp.finding(Check::Race, lane, message)
          .note(warp.code.loc(other.site),
                format("{}, on thread {}, {} it here", theirs, other.thread, does))
          .hint("iterations run in any order: use a serial loop, a reduction or an atomic"));
}

}  // namespace tilewright::sim
