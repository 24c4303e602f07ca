// The generator's scans, reducers, given layouts and asynchronous operations.
#include "generator.h"
#include "layout/layout.h"
#include "support/check.h"

namespace tilewright::fuzz {

void Generator::expert_step() {
  using G = Generator;
  const auto chosen =
      random_.pick({&G::scan, &G::use_reducer, &G::place_fragment, &G::place_loop,
                    &G::load_in_group, &G::load_by_barrier, &G::store_in_group, &G::start_gemm});
  const bool splits_warp = in_role_ && (first_thread_ % 32 != 0 || threads_ % 32 != 0);
  if (splits_warp && (chosen == &G::load_by_barrier || chosen == &G::store_in_group)) return scan();
  (this->*chosen)();
}

void Generator::scan() {
  const Tile source = any_tile();
  if (source.buffer->elements() > 1024) return reduce();
  sample_.features.insert("a scan");
  const Reduction kind = source.wide || random_.percent(30) ? Reduction::Max : Reduction::Sum;
  const Buffer result = allocate(random_.pick({f32, i32}), source.buffer->extents(), home());
  const int axis = random_.between(0, result->rank() - 1);
  builder_.scan(kind, source.buffer, result, axis, random_.percent(30), {});
  tiles_.push_back({result, true});
}

void Generator::use_reducer() {
  const Shape loop = shape();
  const size_t axis = random_.between(0, static_cast<int>(loop.size()) - 1);
  const bool by_axis = loop[axis] <= 40 && random_.percent(70);
  const int64_t cells = by_axis ? loop[axis] : random_.between(1, 5);
  const Tile terms = obtain(type(), loop, home());
  sample_.features.insert("a reducer");
  const Buffer reducer = builder_.allocate_reducer(
      format("re{}", names_++), random_.pick({f32, i32}), {cells},
      random_.pick({Reduction::Sum, Reduction::Sum, Reduction::Max, Reduction::Min}), {});
  builder_.start_reducer(reducer, random_.between(-3, 3), {});
  for (int round = random_.between(1, 2); round > 0; --round) {
    const std::vector<Expr> at = builder_.open_parallel(to_exprs(loop), {});
    const Expr cell = builder_.element(reducer, {by_axis ? at[axis] : index(at, loop, cells)}, {});
    builder_.update_reducer(cell, make_load(terms.buffer, at), {});
    builder_.close();
  }
  builder_.finalize(reducer, {});
  tiles_.push_back({reducer, true, false});
}

std::shared_ptr<const ThreadMap> Generator::thread_map(const Shape& shape, int replicas) {
  std::vector<Expr> at;
  Expr flat = 0;
  for (const int64_t extent : shape) flat = flat * extent + at.emplace_back(make_var("i"));
  const int owners = threads_ / replicas;
  const int run = random_.pick({1, 1, 2, 3, 4, 8});
  const Expr owner = random_.pick({flat, flat, at.front(), at.back()}) / run % owners;
  const Expr replica = make_var("replica");
  const Expr thread = random_.pick({owner * replicas + replica, replica * owners + owner});
  return map_threads(to_exprs(shape), replicas, at, replica, thread + first_thread_, {}, {});
}

void Generator::place_fragment() {
  const Shape extents = shape();
  const Buffer tile = allocate(type(), extents, Scope::Fragment);
  if (tile->elements() <= 512) {
    sample_.features.insert("a given layout");
    builder_.annotate({tile, thread_map(extents, random_.pick({1, 1, 2, 4}))}, {});
  }
  builder_.copy(read_only(tile->type, extents), tile, true, {});
  tiles_.push_back({.buffer = tile, .placed = true});
}

void Generator::place_loop() {
  const Shape extents = shape();
  const Buffer tile = allocate(type(), extents, home());
  const auto threads = thread_map(extents, 1);
  const std::vector<Expr> at = builder_.open_parallel(to_exprs(extents), {});
  if (tile->elements() <= 512 && threads->layout) {
    sample_.features.insert("a given layout");
    builder_.place_iterations(threads, {});
  }
  builder_.store(make_load(tile, at), element(at, extents, tile), {});
  builder_.close();
  tiles_.push_back({tile});
}

/// Other work goes on while the copy is under way.
void Generator::load_between(const CopyFlags& flags, FunctionRef<void()> wait) {
  const Shape extents = shape();
  const Buffer tile = allocate(type(), extents, Scope::Shared);
  if (!tile->in_memory()) return wait();
  sample_.features.insert("an asynchronous operation");
  builder_.copy_as(read_only(tile->type, extents), tile, flags, {});
  if (random_.percent(50)) plain_step();
  wait();
  tiles_.push_back({tile});
}

void Generator::load_in_group() {
  load_between({.completion = Completion::OwnGroup},
               [&] { builder_.instruct(Intrinsic::CopyWait, {0}, {}); });
}

/// A second, empty phase leaves the barrier ready for the next trip of any loop around it.
void Generator::load_by_barrier() {
  const Expr barrier =
      make_load(builder_.allocate_barriers(format("mb{}", names_++), {threads_}, {}), {0});
  const auto meet = [&](int parity) {
    builder_.instruct(Intrinsic::BarrierArrive, {barrier}, {});
    builder_.instruct(Intrinsic::BarrierWait, {barrier, parity}, {});
  };
  load_between({.completion = Completion::OwnBarrier, .barrier = barrier}, [&] {
    meet(0);
    meet(1);
  });
}

void Generator::store_in_group() {
  sample_.features.insert("an asynchronous operation");
  const Buffer tile = any_tile().buffer;
  builder_.copy_as(tile, output(tile->type, tile->extents()),
                   {.completion = Completion::StoreGroup}, {});
  builder_.instruct(Intrinsic::TmaWait, {0}, {});
}

void Generator::start_gemm() {
  sample_.features.insert("an asynchronous operation");
  const Type operands = operand_type();
  const int64_t m = tidy_ ? 64 : extent();
  const Buffer c = allocate(accumulator_type(operands), {m, extent()}, Scope::Fragment);
  product(whole(c), operands, depth(operands), true, true, true)();
  builder_.instruct(Intrinsic::GemmWait, {0}, {});
  tiles_.push_back({c, true});
}

}  // namespace tilewright::fuzz
