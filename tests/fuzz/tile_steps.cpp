// The generator's collective operations.
#include <algorithm>

#include "generator.h"

namespace tilewright::fuzz {
namespace {

/// The address that lies `at` from the corner, along the last dimensions.
Expr within(const Region& region, const std::vector<Expr>& at) {
  std::vector<Expr> index = region.corner->args;
  const size_t leading = index.size() - at.size();
  for (size_t d = 0; d < at.size(); ++d) index[leading + d] = index[leading + d] + at[d];
  return make_address(region.buffer(), index);
}

}  // namespace

Generator::Tile Generator::load(Type type, const Shape& shape, Scope scope) {
  const Region from = read_only(!is_signed(type) || random_.percent(85) ? type : any_type(), shape);
  const Buffer tile = allocate(type, shape, scope);
  const std::vector<int> axes = whole(tile).axes();
  const size_t cut = random_.between(0, 15);
  if (cut < axes.size() && shape[axes[cut]] % 4 == 0) {
    const int64_t half = shape[axes[cut]] / 2;
    for (const Expr start : {half, int64_t{0}}) {
      const auto part = [&](Region region) {
        const int axis = region.axes()[cut];
        region.corner = region.at({axis}, {&start, 1});
        region.extents[axis] = half;
        return region;
      };
      builder_.copy(part(from), part(whole(tile)), true, {});
    }
  } else {
    builder_.copy(from, tile, random_.percent(92), {});
  }
  return tiles_.emplace_back(Tile{tile});
}

/// Rows by a table, which may name one just outside the tensor at either end.
Generator::Tile Generator::gather(Type type, const Shape& shape, Scope scope) {
  Shape whole = shape;
  whole[0] = random_.between(1, 40);
  const Coordinate which = coordinate();
  const Buffer rows = tensor(i32, {which.count, shape[0]}, -1, static_cast<int>(whole[0]));
  const Buffer source = tensor(type, whole);
  const Buffer tile = allocate(type, shape, scope);
  const std::vector<Expr> at = builder_.open_parallel(to_exprs(shape), {});
  std::vector<Expr> from = at;
  from[0] = make_load(rows, {which.value, at[0]});
  if (random_.percent(50)) from[0] = builder_.bind("row", from[0], {});
  builder_.store(make_load(tile, at), make_load(source, from), {});
  builder_.close();
  return tiles_.emplace_back(Tile{tile});
}

Generator::Tile Generator::compute(Type type, const Shape& shape, Scope scope) {
  const Buffer tile = allocate(type, shape, scope);
  if (random_.percent(10)) {
    builder_.fill(tile, random_.between(-3, 3), {});
    return tiles_.emplace_back(Tile{tile});
  }
  // The loop may run over the flat index, or over the dimensions in another order.
  Shape loop = shape;
  const int order = random_.between(0, 9);
  if (order == 0) loop = {tile->elements()};
  if (order == 1) std::ranges::reverse(loop);
  const std::vector<Expr> vars = builder_.open_parallel(to_exprs(loop), {});
  std::vector<Expr> at = order == 0 ? unflatten(vars[0], tile->shape) : vars;
  if (order == 1) std::ranges::reverse(at);
  builder_.store(make_load(tile, at), element(at, shape, tile), {});
  builder_.close();
  return tiles_.emplace_back(Tile{tile});
}

Generator::Tile Generator::obtain(Type type, const Shape& shape, Scope scope) {
  if (!is_signed(type)) return load(type, shape, scope);
  const auto old = find([&](const Tile& tile) { return tile.buffer->extents() == shape; });
  if (!old || random_.percent(20)) {
    const auto make = random_.pick({&Generator::load, &Generator::load, &Generator::load,
                                    &Generator::load, &Generator::gather, &Generator::compute});
    return (this->*make)(type, shape, scope);
  }
  if (!old->wide && old->buffer->type == type && random_.percent(70)) return *old;
  const Buffer tile = allocate(type, shape, scope);
  if (old->wide) {
    const std::vector<Expr> at = builder_.open_parallel(to_exprs(shape), {});
    builder_.store(make_load(tile, at), fold_back(make_load(old->buffer, at)), {});
    builder_.close();
  } else {
    builder_.copy(old->buffer, tile, true, {});
  }
  return tiles_.emplace_back(Tile{tile});
}

void Generator::store(const Tile& tile) {
  const Shape shape = tile.buffer->extents();
  Type stored = random_.percent(60) ? tile.buffer->type : random_.pick({f32, f16, bf16, i32});
  if (random_.percent(4)) stored = any_type();
  const Region to = output(stored, shape);
  Buffer from = tile.buffer;
  if (from->scope == Scope::Fragment && random_.percent(25)) {
    from = allocate(stored, shape, Scope::Shared);
    builder_.copy(tile.buffer, from, true, {});
  }
  if (random_.percent(85)) return builder_.copy(from, to, true, {});

  const std::vector<Expr> at = builder_.open_parallel(to_exprs(shape), {});
  // An update shows an iteration that runs twice.
  const Expr target = load_of(within(to, at));
  builder_.store(target, cast(f32, target) + cast(f32, make_load(from, at)), {});
  builder_.close();
}

/// The later store wins, whichever way each of them takes to global memory.
void Generator::store_twice() {
  const Tile first = any_tile();
  const Shape shape = first.buffer->extents();
  const Type type = first.buffer->type;
  const Tile second = obtain(type, shape, home());
  const Coordinate visit = std::exchange(visit_, random_.percent(50) ? visit_ : Coordinate{});
  const Region to = output(type, shape);
  visit_ = visit;
  builder_.copy(first.buffer, to, true, {});
  if (random_.percent(30)) return;
  builder_.open_if(random_.percent(50) ? uniform_condition() : true, {});
  builder_.copy(second.buffer, to, true, {});
  builder_.close();
}

void Generator::update() {
  const Tile tile = any_tile();
  if (!tile.writable) return;
  const Shape shape = tile.buffer->extents();
  Shape visited = shape;
  const int64_t skipped =
      random_.percent(15) ? random_.between(0, static_cast<int>(shape.back()) - 1) : 0;
  visited.back() -= skipped;
  std::vector<Expr> at = builder_.open_parallel(to_exprs(visited), {});
  if (random_.percent(50)) at.back() = at.back() + skipped;

  const int form = random_.between(0, 9);
  if (form == 0) builder_.open_if(element(at, shape, tile.buffer) > 0, {});
  if (form == 1) builder_.open_if(at.front() >= at.back() - visit_.value, {});
  std::vector<Expr> inner = at;
  Shape inner_shape = shape;
  if (form == 2) {
    inner_shape.push_back(random_.between(2, 4));
    inner.push_back(builder_.open_loop(0, inner_shape.back(), 1, LoopKind::Serial, 0, {}));
  }
  const Expr target = make_load(tile.buffer, at);
  const Expr value = element(inner, inner_shape, tile.buffer);
  const Expr sum = cast(f32, target) + cast(f32, value);
  builder_.store(target, tile.wide ? sum : random_.percent(50) ? fold_back(sum) : value, {});
  if (form <= 2) builder_.close();
  builder_.close();
}

/// Each iteration stores to an element of its own, which is not the one that its index names.
void Generator::scatter() {
  const Tile tile = any_tile();
  const Shape shape = tile.buffer->extents();
  const Region to =
      tile.writable && random_.percent(70) ? whole(tile.buffer) : output(type(), shape);
  Shape visited = shape;
  const int64_t stride = std::min<int64_t>(random_.pick({1, 1, 2, 3}), shape.back());
  visited.back() /= stride;
  const std::vector<Expr> vars = builder_.open_parallel(to_exprs(visited), {});
  std::vector<Expr> at = vars;
  for (size_t d = 0; d < at.size(); ++d) {
    if (random_.percent(60)) at[d] = permuted(vars[d], visited[d]);
  }
  const Expr first = at.back() * stride;
  for (int64_t next = stride - 1; next >= 0; next -= random_.between(1, 2)) {
    at.back() = first + next;
    builder_.store(load_of(within(to, at)), element(vars, visited, to.buffer()), {});
  }
  builder_.close();
}

/// Numbers that are not small, through casts that round, saturate and wrap. Nothing is summed.
void Generator::convert_numbers() {
  const auto next_type = [&] {
    return random_.pick({f32, f32,     f32, f16, f16, bf16, bf16, e4m3, e5m2, e2m1, e8m0, tf32,
                         f64, boolean, i4,  u4,  i8,  u8,   i16,  u16,  i32,  u32,  i64,  u64});
  };
  const Shape extents = shape();
  const int most = random_.pick({40, 5000, 1 << 20});
  const Buffer numbers = tensor(random_.pick({f32, f32, f64, i32}), extents, -most, most);
  const Type first = next_type();
  Buffer tile = allocate(first, extents, home());
  const std::vector<Expr> at = builder_.open_parallel(to_exprs(extents), {});
  builder_.store(make_load(tile, at), make_load(numbers, at) * random_.pick({1.0, 0.125, 0.1}), {});
  builder_.close();
  for (int count = random_.between(0, 2); count > 0; --count) {
    const Type type = next_type();
    const Buffer from = std::exchange(tile, allocate(type, extents, home()));
    builder_.copy(from, tile, true, {});
  }
  builder_.copy(tile, output(random_.percent(50) ? tile->type : next_type(), extents), true, {});
}

/// Several statements in one iteration, each of which sees what the earlier ones did.
void Generator::update_several() {
  const Shape extents = shape();
  std::vector<Expr> cells;
  std::vector<Region> places;
  for (int count = random_.between(2, 3); count > 0; --count) {
    const Type element = type();
    if (random_.percent(25)) {
      places.push_back(output(element, extents));
    } else if (const Tile tile = obtain(element, extents, home());
               tile.writable && !tile.buffer->base) {
      places.push_back(whole(tile.buffer));
    }
  }
  if (places.empty()) return;
  const std::vector<Expr> at = builder_.open_parallel(to_exprs(extents), {});
  for (const Region& place : places) cells.push_back(load_of(within(place, at)));
  const Expr kept = make_load(allocate(f32, {1}, Scope::Local), {0});
  builder_.store(kept, random_.pick(cells), {});
  cells.push_back(kept);

  for (int count = random_.between(2, 4); count > 0; --count) {
    const std::vector<Expr> x{cast(f32, random_.pick(cells)), cast(f32, random_.pick(cells))};
    const int form = random_.between(0, 7);
    const Expr condition =
        random_.pick({x[0] > 0, at.back() % 4 != 1, at.front() < extents.front() / 2});
    if (form < 3) builder_.open_if(condition, {});
    if (form == 0) builder_.jump(false, {});
    if (form == 1) builder_.store(random_.pick(cells), x[1], {});
    if (form == 1) builder_.open_else();
    const Expr value =
        random_.pick({x[0], fold_back(x[0] + x[1] + 1), select(condition, x[0], x[1])});
    if (form > 0) builder_.store(random_.pick(cells), value, {});
    if (form < 3) builder_.close();
  }
  builder_.close();
}

/// In a loop, the tile outlives the trip that filled it.
void Generator::reload() {
  const Tile tile = any_tile();
  if (!tile.writable) return;
  if (random_.percent(40)) store(tile);
  builder_.copy(input(tile.buffer->type, tile.buffer->extents()), tile.buffer, true, {});
}

/// How many is known only when the kernel runs.
void Generator::copy_some_rows() {
  const Tile tile = any_tile();
  const Shape shape = tile.buffer->extents();
  const bool loads = tile.writable && random_.percent(50);
  Region far = loads ? input(tile.buffer->type, shape) : output(tile.buffer->type, shape);
  Region near = whole(tile.buffer);
  if (near.axes().empty()) return;
  const int which = random_.between(0, static_cast<int>(near.axes().size()) - 1);
  const auto most = static_cast<int>(shape[near.axes()[which]]);
  const Expr count = random_.percent(50) ? scalar(random_.between(0, most))
                                         : max(most - 5 * coordinate().value - 1, 0);
  far.extents[far.axes()[which]] = count;
  near.extents[near.axes()[which]] = count;
  loads ? builder_.copy(far, near, true, {}) : builder_.copy(near, far, true, {});
}

/// A parallel loop whose extents are known only when the kernel runs.
void Generator::visit_some() {
  const Tile tile = any_tile();
  const Shape shape = tile.buffer->extents();
  const bool stores = !tile.writable || random_.percent(60);
  const Region from = random_.percent(50) || !stores ? input(type(), shape) : whole(tile.buffer);
  const Region to = stores ? output(f32, shape) : whole(tile.buffer);
  std::vector<Expr> extents = tile.buffer->shape;
  for (Expr& extent : extents) {
    const auto most = static_cast<int>(constant(extent));
    const Expr fewer = scalar(random_.between(-1, most));
    extent =
        random_.pick({extent, fewer, min(fewer, most), fewer / 8 * 8, most - coordinate().value});
  }
  const std::vector<Expr> at = builder_.open_parallel(extents, {});
  const Expr target = load_of(within(to, at));
  const Expr sum = cast(f32, target) + cast(f32, load_of(within(from, at)));
  builder_.store(target, stores ? sum : fold_back(sum), {});
  builder_.close();
}

/// A copy is complete before what depends on it. In a loop, each trip reads what the last stored.
void Generator::pass_through_global() {
  const Tile from = any_tile();
  if (from.wide) return;
  const Shape shape = from.buffer->extents();
  const Coordinate visit = std::exchange(visit_, {});
  const Region place = output(from.buffer->type, shape);
  visit_ = visit;
  const Buffer to = allocate(from.buffer->type, shape, home());
  const bool stores_first = random_.percent(50);
  if (stores_first) builder_.copy(from.buffer, place, true, {});
  builder_.copy(place, to, true, {});
  if (!stores_first) builder_.copy(from.buffer, place, true, {});
  tiles_.push_back({to});
}

/// Only integers, since the sign of a zero is left open.
void Generator::view_as_bytes() {
  const Type type = random_.pick({i16, i32, i32, i64});
  Shape extents = shape();
  const Tile tile = obtain(type, extents, home());
  const Type part = random_.pick({i8, i8, i16, Type{Type::UInt, type.bits}});
  extents.back() *= type.bits / part.bits;
  const Buffer bytes = view(tile.buffer, part, to_exprs(extents), {});
  builder_.copy(bytes, output(part, extents), true, {});
  if (part.is_signed_integer())
    tiles_.push_back({.buffer = bytes, .wide = true, .writable = false});
}

/// Between parts of two tiles, or of one, or from a tensor into a part of a tile.
void Generator::copy_part() {
  const Tile to = any_tile();
  const auto from = find([&](const Tile& tile) {
    return !tile.wide && tile.buffer->rank() == to.buffer->rank() &&
           (tile.buffer == to.buffer || storage(tile.buffer) != storage(to.buffer));
  });
  if (!to.writable) return;
  const bool from_tensor = !from || random_.percent(30);
  const Shape limit = (from_tensor ? to : *from).buffer->extents();
  Shape extents = to.buffer->extents();
  for (size_t d = 0; d < extents.size(); ++d) {
    extents[d] = std::min(extents[d], limit[d]);
    if (random_.percent(60))
      extents[d] = tidy_ ? (extents[d] + 1) / 2 : random_.between(1, static_cast<int>(extents[d]));
  }
  const auto part = [&](const Buffer& buffer) {
    std::vector<Expr> corner;
    for (size_t d = 0; d < extents.size(); ++d) {
      const auto room = static_cast<int>(buffer->extents()[d] - extents[d]);
      const int place = tidy_ ? room * random_.between(0, 1) : random_.between(0, room);
      corner.push_back(random_.percent(20) ? coordinate().value % 2 * place : place);
    }
    return Region{make_address(buffer, corner), to_exprs(extents)};
  };
  const Region target = part(to.buffer);
  if (random_.percent(15)) return builder_.fill(target, random_.between(-3, 3), {});
  builder_.copy(from_tensor ? input(to.buffer->type, extents) : part(from->buffer), target, true,
                {});
}

void Generator::reshape() {
  Tile tile = any_tile();
  const int64_t elements = tile.buffer->elements();
  Shape shape{elements};
  for (int parts = random_.between(0, 2); parts > 0; --parts) {
    const int64_t factor = random_.pick({2, 3, 4, 8, 16, 32, 64});
    if (shape[0] % factor != 0) continue;
    shape[0] /= factor;
    shape.insert(shape.begin() + 1, factor);
  }
  tile.buffer = view(tile.buffer, tile.buffer->type, to_exprs(shape), {});
  tiles_.push_back(tile);
}

void Generator::transpose() {
  const Tile from = any_tile();
  if (from.buffer->rank() != 2 || std::ranges::min(from.buffer->extents()) == 1) return;
  const Shape shape = from.buffer->extents();
  const Buffer to = allocate(from.buffer->type, {shape[1], shape[0]}, home());
  builder_.transpose(from.buffer, to, {});
  tiles_.push_back({to, from.wide});
}

void Generator::reduce() {
  sample_.features.insert("a reduction");
  using enum Reduction;
  const Tile source = any_tile();
  const Reduction kind = random_.pick({Sum, Sum, Max, Max, Min, AbsSum, AbsMax});
  const bool wide = source.wide || kind == Sum || kind == AbsSum;
  Shape shape = source.buffer->extents();
  const ReduceFlags flags{random_.percent(60) ? source.buffer->rank() - 1
                                              : random_.between(0, source.buffer->rank() - 1),
                          random_.percent(70), random_.percent(10)};
  const bool brief = shape[flags.axis] <= 64 && !source.wide;
  shape[flags.axis] = 1;
  if (shape.size() > 1 && random_.percent(85)) shape.erase(shape.begin() + flags.axis);

  Type type = random_.pick({f32, f32, f32, i32, i64, f64});
  if ((brief || !wide) && random_.percent(30)) type = random_.pick({f16, bf16, wide ? i16 : i8});
  const Buffer result =
      allocate(type, shape, random_.percent(80) ? Scope::Fragment : Scope::Shared);
  if (!flags.clear) builder_.copy(input(type, shape), result, true, {});
  builder_.reduce(kind, source.buffer, result, flags, {});
  tiles_.push_back({result, wide});
}

/// From a slice of a tile into a row of another, whose other rows must stay as they are.
void Generator::reduce_part() {
  const auto source = find([](const Tile& tile) { return !tile.wide && tile.buffer->rank() == 2; });
  if (!source) return reduce();
  sample_.features.insert("a reduction");
  std::vector<Expr> corner;
  Shape extents;
  for (const int64_t extent : source->buffer->extents()) {
    const int skipped = random_.between(0, static_cast<int>(extent / 2));
    corner.push_back(random_.pick<Expr>({0, skipped, coordinate().value % 2 * skipped}));
    extents.push_back(extent - skipped);
  }
  const int axis = random_.between(0, 1);
  const Buffer rows = load(f32, {2, extents[1 - axis]}, home()).buffer;
  tiles_.back().wide = true;
  const Reduction kind = random_.pick({Reduction::Sum, Reduction::Min});
  const Region part{make_address(source->buffer, corner), to_exprs(extents)};
  const Region row{make_address(rows, {coordinate().value % 2, 0}), {1, rows->shape[1]}};
  builder_.reduce(kind, part, row, {axis, random_.percent(50)}, {});
}

/// Each iteration updates an element of its own and keeps the old value, so one that runs twice, as
/// on a replica, shows.
void Generator::atomic_tickets() {
  sample_.features.insert("an atomic");
  const Shape extents = shape();
  const Tile kept = obtain(random_.pick({i32, f32}), extents, Scope::Fragment);
  const Region cells = output(kept.buffer->type, extents);
  const std::vector<Expr> at = builder_.open_parallel(to_exprs(extents), {});
  const Expr own = make_load(kept.buffer, at);
  const Expr old =
      builder_.atomic(Intrinsic::AtomicAdd, within(cells, at), own + 1, MemoryOrder::Relaxed, {});
  if (kept.writable) builder_.store(own, fold_back(old), {});
  builder_.close();
}

/// Into a tensor where blocks and trips meet.
void Generator::atomic_tile() {
  sample_.features.insert("an atomic");
  using enum Intrinsic;
  const Tile source = any_tile();
  const Intrinsic kind = random_.pick({AtomicAdd, AtomicAdd, AtomicAdd, AtomicMax, AtomicMin});
  const Type type = source.wide || kind != AtomicAdd
                        ? random_.pick({f32, f32, f32, i32, i64, f64})
                        : random_.pick({f32, f32, i32, f16, f16, bf16});
  const Shape shape = source.buffer->extents();
  if (random_.percent(20)) {
    const Buffer totals = load(type, shape, Scope::Shared).buffer;
    if (!totals->in_memory()) return;
    tiles_.back().wide = true;
    return builder_.atomic_tile(kind, totals, source.buffer, MemoryOrder::Relaxed, {});
  }
  if (random_.percent(75)) {
    return builder_.atomic_tile(kind, input(type, shape), source.buffer, MemoryOrder::Relaxed, {});
  }
  const int64_t bins = random_.between(1, 20);
  const Buffer totals = tensor(type.bits == 32 ? type : f32, {bins});
  const std::vector<Expr> at = builder_.open_parallel(to_exprs(shape), {});
  const Expr bin = make_load(totals, {index(at, shape, bins)});
  builder_.atomic(kind, bin, fold_back(make_load(source.buffer, at)), MemoryOrder::Relaxed, {});
  builder_.close();
}

}  // namespace tilewright::fuzz
