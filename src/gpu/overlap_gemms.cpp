#include "gpu/overlap_gemms.h"

#include "gpu/pipelines.h"

namespace tilewright {
namespace {

bool can_run_behind(const Stmt& stmt, const Place& place) {
  const auto* gemm = stmt.as<Gemm>();
  return gemm != nullptr && gemm->plan.unit == GemmPlan::Wgmma && !gemm->plan.promote &&
         gemm->plan.warps_m * gemm->plan.warps_n * kWarpSize == place.threads.count;
}

Stmt issued(const Stmt& stmt) {
  Gemm gemm = *stmt.as<Gemm>();
  gemm.async = true;
  return {std::move(gemm), stmt.loc()};
}

/// A trip, in order. Each gemm is followed by the releases of the slots that it read.
struct Trip {
  Block head;  ///< Ends with the first gemm.
  Block head_releases;
  Block middle;
  Block tail;  ///< The wait for the second gemm's slots, then that gemm.
  Block tail_releases;
};

std::optional<Trip> split_trip(const Block& body, const Place& place) {
  const auto back_over = [&](auto end, FunctionRef<bool(const Stmt&)> test) {
    while (end != body.begin() && test(end[-1])) --end;
    return end;
  };
  const auto tail_end = back_over(body.end(), is_release);
  if (tail_end == body.begin() || !can_run_behind(tail_end[-1], place)) return std::nullopt;
  const auto tail = back_over(tail_end - 1, is_await);
  const auto head_end = back_over(tail, [](const Stmt& stmt) { return !contains<Gemm>({stmt}); });
  if (head_end == body.begin() || !can_run_behind(head_end[-1], place)) return std::nullopt;
  const auto middle = std::find_if_not(head_end, tail, is_release);
  return Trip{{body.begin(), head_end},
              {head_end, middle},
              {middle, tail},
              {tail, tail_end},
              {tail_end, body.end()}};
}

bool can_defer(const For& loop, const Trip& trip) {
  const Gemm& second = *trip.tail.back().as<Gemm>();
  Block deferred = trip.tail;
  append(deferred, trip.tail_releases);
  Block earlier = trip.head;
  append(earlier, trip.middle);
  const Effects needs = effects(deferred);
  const auto binds_for_tail = [&](const Stmt& stmt) {
    if (const auto* allocate = stmt.as<Allocate>()) return needs.touches(allocate->buffer);
    return stmt.as<Let>() != nullptr && uses(deferred, stmt.as<Let>()->var);
  };
  // B must come from a ring of its own that has a second slot, or the producer would wait for the
  // one that is held back.
  return !second.a.buffer()->in_memory() &&
         storage(second.b.buffer())->ordering == Ordering::Protocol &&
         storage(second.b.buffer())->versions > 1 && calls(trip.tail, Intrinsic::BarrierWait) &&
         !effects(earlier).touches(second.b.buffer()) &&
         !needs.conflicts_with(effects(trip.head)) && !uses(deferred, loop.var) &&
         std::ranges::none_of(earlier, binds_for_tail) && !jumps_out(loop.body) &&
         !contains<Call>(trip.middle) && !loop.extent->has_load;
}

Block steady_trip(const Trip& trip) {
  const Stmt& first = trip.head.back();
  const Stmt& second = trip.tail.back();
  const Loc& loc = second.loc();
  Block beside;
  Block after;
  for (const Stmt& stmt : trip.middle) {
    const Effects touched = effects({stmt});
    const auto binds_for = [&](const Stmt& late) {
      return late.as<Let>() != nullptr && uses(Block{stmt}, late.as<Let>()->var);
    };
    const bool waits = touched.conflicts_with(effects({second})) ||
                       touched.conflicts_with(effects(after)) ||
                       std::ranges::any_of(after, binds_for);
    (waits ? after : beside).push_back(stmt);
  }

  Block result(trip.head.begin(), trip.head.end() - 1);
  result.push_back(issued(first));
  result.insert(result.end(), trip.tail.begin(), trip.tail.end() - 1);
  result.push_back(issued(second));
  result.push_back(make_call(Intrinsic::GemmWait, {1, first.as<Gemm>()->c.corner}, first.loc()));
  append(result, trip.head_releases);
  append(result, beside);
  result.push_back(make_call(Intrinsic::GemmWait, {0, second.as<Gemm>()->c.corner}, loc));
  append(result, trip.tail_releases);
  append(result, after);
  return result;
}

}  // namespace

Block overlap_gemms(const Block& body, const Context& context) {
  return rewrite(body, context.top, [&](const Stmt& stmt, const Place& place) -> Replacement {
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->kind != LoopKind::Pipelined) return std::nullopt;
    const std::optional<Trip> trip = split_trip(loop->body, place);
    if (!trip || !can_defer(*loop, *trip)) return std::nullopt;
    context.choose(trip->tail.back().loc(), Form::DeferredGemm);
    Block first = trip->head;
    append(first, trip->head_releases);
    append(first, trip->middle);
    Block all = substitute(first, {{loop->var, 0}});
    const Expr later = make_var(loop->var->name, loop->var.type());
    all.emplace_back(
        For{later, loop->extent - 1, substitute(steady_trip(*trip), {{loop->var, later + 1}}),
            LoopKind::Rolled},
        stmt.loc());
    append(all, trip->tail);
    append(all, trip->tail_releases);
    return Block{{If{loop->extent > 0, std::move(all)}, stmt.loc()}};
  });
}

}  // namespace tilewright
