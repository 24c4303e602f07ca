// An accumulator gives each warp strips of 16 rows. The warp packs one panel of a strip at a time
// into a tile of its own and hands that to TMA, so an epilogue needs no barrier and little memory.
#include "gpu/lowering.h"
#include "gpu/tma.h"
#include "layout/panels.h"
#include "passes/tile_rewrites.h"

namespace tilewright {
namespace {

/// The width of a warp's strips; 0 if the layout is not an accumulator's.
int64_t strip_width(const Layout& layout) {
  const auto& t = layout.threads;
  const auto& r = layout.registers;
  const bool matches = t.size() >= 2 && r.size() >= 3 && t[0] == Digit{4, 1, 2} &&
                       t[1] == Digit{8, 0, 1} && r[0] == Digit{2, 1, 1} && r[1] == Digit{2, 0, 8} &&
                       r[2].axis == 1 && r[2].stride == 8;
  return matches && layout.shape.size() == 2 && !layout.is_padded() && layout.replicas() == 1
             ? 8 * r[2].extent
             : 0;
}

}  // namespace

std::optional<Block> store_by_warps(const Stmt& stmt, const Place& place, Lowering& lowering) {
  const Parallel& loop = *stmt.as<Parallel>();
  const Store* store = only_store(stmt);
  const Context& context = lowering.context();
  const bool by_hand = loop.completion == Completion::StoreGroup;
  if (store == nullptr || !lowering.stages_epilogues() || !loop.allow_tma || !loop.layout ||
      !place.threads.whole(kWarpSize) || store->target->buffer->scope != Scope::Global ||
      !(by_hand || lowering.is_stored_apart(store->target->buffer)) ||
      !lowering.multipliers().contains(place.threads) ||
      !std::ranges::equal(loop.extents, to_exprs(loop.layout->shape), same)) {
    return std::nullopt;
  }
  const Layout& layout = *loop.layout;
  const Type type = store->target->buffer->type;
  const int64_t strip = strip_width(layout);
  const std::optional<Region> box = as_box(loop, store->target, place.facts);
  int width = 128;
  while (width >= 32 && strip * type.total_bits() % (int64_t{8} * width) != 0) width /= 2;
  if (strip == 0 || width < 32 || type.bits < 8 || type.total_bits() > 32 || !box ||
      box->corner->has_load || box->axes().back() + 1 != box->buffer()->rank()) {
    return std::nullopt;
  }
  const int64_t columns = width / type.bytes();
  const std::vector<int> axes = box->axes();
  const auto map = map_tensor(box->corner, axes[0], 16, columns, width, true, context, place.facts);
  if (!map) return std::nullopt;

  const Loc& loc = stmt.loc();
  context.choose(loc, Form::StagedEpilogue);
  const Buffer staging = lowering.staging(type, width, loc);
  const int64_t slots = columns / 2;
  const int64_t panels = layout.slots() / slots;
  const Expr panel = make_var("panel");
  const Expr side = panel % 2;
  Parallel packing = loop;
  const int first_warp = lowering.multipliers().begin / kWarpSize;
  const Expr target = make_address(staging, {place.thread / kWarpSize - first_warp, side,
                                             loop.vars[0] % 16, loop.vars[1] % columns});
  packing.body = {{Store{target, store->value}, loc}};

  const Expr warp_start = (context.warp - place.threads.begin / kWarpSize) * kWarpSize;
  const Expr corner = box->at(axes, layout.coordinates(warp_start, panel * slots));
  std::vector<Expr> args{
      intern(*map, lowering.tensor_maps()),
      unswizzled(make_address(staging, {context.warp - first_warp, side, 0, 0}))};
  for (const Expr& coordinate : tma_coordinates(corner)) args.push_back(coordinate);

  const Stmt sync = make_call(Intrinsic::SyncWarp, {make_int(u32, -1)}, loc);
  const Stmt wait_for_one = make_call(Intrinsic::TmaWaitRead, {1}, loc);
  const Stmt wait_for_all = make_call(Intrinsic::TmaWaitRead, {0}, loc);
  Block trip{
      {If{panel == 0, {wait_for_all, sync}, {{If{panel > 1, {wait_for_one, sync}}, loc}}}, loc}};
  Place inner = place;
  inner.facts.add_range(panel, panels);
  append(trip, run_slots(packing, layout, panel * slots, slots, inner, lowering, loc));
  append(trip, {make_call(Intrinsic::FenceProxy, {}, loc), sync});
  const Call issue{.intrinsic = Intrinsic::TmaStore,
                   .args = std::move(args),
                   .eviction = loop.eviction,
                   .by_hand = by_hand};
  append(trip, in_one_lane({{issue, loc}, make_call(Intrinsic::TmaCommit, {}, loc)}, loc));

  Block body{{For{panel, panels, std::move(trip), LoopKind::Unrolled}, loc}};
  // A later trip of the program's own loop may store to the same place.
  if (place.loops > 0 && !by_hand) body.push_back(make_call(Intrinsic::TmaWait, {0}, loc));
  return Block{{Share{{{If{place.rank() < layout.thread_count(), std::move(body)}, loc}}}, loc}};
}

}  // namespace tilewright
