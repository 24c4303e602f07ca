// A reduction goes within each thread, then across lanes by shuffles, then through shared memory.
// All the holders of a result combine the same values in the same order, so they agree to the bit.
#include "gpu/lowering.h"
#include "support/integers.h"

namespace tilewright {
namespace {

constexpr int64_t kMostExchangedBytes = 16384;

/// How the threads along the reduced axis divide between shuffles and shared memory.
struct Exchange {
  std::vector<int> distances;  ///< Between the lanes that swap.
  Expr part = 0;               ///< Which of `parts` groups of lanes this thread is in.
  int64_t parts = 1;
  Expr leads = true;  ///< Whether it is the first of its group.
  Expr owner = 0;     ///< Which of `owners` sets of results it has.
  int64_t owners = 1;
};

Exchange plan_exchange(const Layout& layout, int axis, const Place& place) {
  Exchange exchange;
  int64_t weight = 1;
  for (const Digit& digit : layout.threads) {
    int64_t extent = digit.extent;
    if (digit.axis == axis) {
      for (; place.threads.whole(kWarpSize) && extent % 2 == 0 && is_power_of_two(weight) &&
             weight < kWarpSize;
           extent /= 2, weight *= 2) {
        exchange.distances.push_back(static_cast<int>(weight));
        exchange.leads = exchange.leads && place.rank() / weight % 2 == 0;
      }
      exchange.part = exchange.part + place.rank() / weight % extent * exchange.parts;
      exchange.parts *= extent;
    } else if (digit.axis != Digit::kReplica) {
      exchange.owner = exchange.owner + place.rank() / weight % extent * exchange.owners;
      exchange.owners *= extent;
    }
    weight *= extent;
  }
  return exchange;
}

}  // namespace

Block lower_reduce(const Reduce& reduce, const Place& place, Lowering& lowering, const Loc& loc) {
  const Layout& from = lowering.layout(reduce.source);
  const Layout& to = lowering.layout(reduce.result);
  const Buffer terms = lowering.registers(reduce.source);
  const Buffer totals = lowering.registers(reduce.result);
  const Expr slot = make_var("slot");
  const Expr total = make_load(totals, {slot});
  const auto each = [&](const Layout& layout, Block body) {
    return Stmt(For{slot, layout.slots(), std::move(body), LoopKind::Unrolled}, loc);
  };
  const Expr takes_part = place.rank() < from.thread_count();

  const Expr own_total = make_load(totals, {to.slot_of(from.coordinates(0, slot))});
  const Stmt add = make_store(own_total, reduce.combine(own_total, make_load(terms, {slot})), loc);
  Block local{
      each(to, {make_store(total, reduce.identity(), loc)}),
      each(from,
           {{If{takes_part && from.is_real(from.coordinates(place.rank(), slot)), {add}}, loc}})};
  const Exchange exchange = plan_exchange(from, reduce.axis, place);
  for (const int distance : exchange.distances) {
    lowering.context().choose(loc, Form::ShuffleReduction);
    const Expr other = make_var("other", totals->type);
    local.push_back(
        each(to, {make_call(Intrinsic::ShuffleXor, {total, distance, kWarpSize, make_int(u32, -1)},
                            loc, other),
                  make_store(total, reduce.combine(total, other), loc)}));
  }
  if (exchange.parts == 1) return {{Share{std::move(local)}, loc}};

  lowering.context().choose(loc, Form::SharedReduction);
  const int64_t row_bytes = exchange.parts * exchange.owners * totals->type.bytes();
  int64_t rows = std::clamp<int64_t>(kMostExchangedBytes / row_bytes, 1, to.slots());
  while (to.slots() % rows != 0) --rows;
  const Buffer parts = make_scratch(reduce.result->name + "s", totals->type, Scope::Shared,
                                    {rows, exchange.parts, exchange.owners}, loc);
  const Expr round = make_var("round");
  const Expr row = make_var("row");
  const Expr part = make_var("part");
  const Expr held = make_load(totals, {round * rows + row});
  const auto each_row = [&](const Expr& condition, Block body) {
    const Stmt loop(For{row, rows, std::move(body), LoopKind::Unrolled}, loc);
    return Stmt(Share{{{If{condition, {loop}}, loc}}}, loc);
  };
  const Stmt publish =
      make_store(make_address(parts, {row, exchange.part, exchange.owner}), held, loc);
  const Stmt join =
      make_store(held, reduce.combine(held, make_load(parts, {row, part, exchange.owner})), loc);
  const Block gather{make_store(held, reduce.identity(), loc),
                     {For{part,
                          exchange.parts,
                          {join},
                          exchange.parts <= 32 ? LoopKind::Vectorized : LoopKind::Serial},
                      loc}};
  const Block one_round{
      each_row(takes_part && exchange.leads && from.is_first_replica(place.rank()), {publish}),
      each_row(takes_part, gather)};
  return {{Share{std::move(local)}, loc},
          {For{round, to.slots() / rows, one_round, LoopKind::Unrolled}, loc}};
}

}  // namespace tilewright
