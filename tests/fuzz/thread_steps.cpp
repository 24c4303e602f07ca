// The generator's thread-level code: each thread passes one small `i32` through a few stages.
#include "generator.h"

namespace tilewright::fuzz {

void Generator::thread_code() {
  sample_.features.insert("thread-level code");
  const Expr thread = rank();
  const auto own_element = [&](const Region& row) {
    return load_of(row.at(row.axes(1), {&thread, 1}));
  };
  const auto tile = find([](const Tile& t) { return t.buffer->scope == Scope::Shared; });
  Expr value;
  if (tile && random_.percent(60)) {
    const Expr position = (thread * random_.between(1, 9)) % tile->buffer->elements();
    value = make_load(tile->buffer, unflatten(position, tile->buffer->shape));
  } else {
    value = own_element(input(any_type(), {threads_}));
  }

  for (int stages = random_.between(1, 3); stages > 0; --stages) {
    const auto stage =
        random_.pick({&Generator::exchange, &Generator::shuffle, &Generator::use_local_array,
                      &Generator::diverge, &Generator::count_atomically,
                      &Generator::exchange_among_some, &Generator::copy_vectors});
    value = (this->*stage)(builder_.bind("v", fold_back(value), {}));
  }
  value = builder_.bind("v", fold_back(value), {});

  const Buffer kept = allocate(type(), {threads_}, Scope::Shared);
  if (kept->scope == Scope::Shared && random_.percent(50)) {
    builder_.store(make_load(kept, {thread}), value, {});
    tiles_.push_back({kept});
    return;
  }
  builder_.store(own_element(output(i32, {threads_})), value, {});
}

/// Through shared memory, where the barriers are usually the compiler's job.
Expr Generator::exchange(const Expr& value) {
  const Expr thread = rank();
  const Buffer cells =
      builder_.allocate("cells", random_.pick({i32, i8, f16, f64}), Scope::Shared, {threads_}, {});
  builder_.store(make_load(cells, {thread}), value, {});
  if (!in_role_ && random_.percent(25)) builder_.sync_threads({});
  const Expr neighbour = make_load(cells, {(thread + random_.between(1, 40)) % threads_});
  if (random_.percent(50)) {
    builder_.open_loop(0, random_.between(1, 3), 1, LoopKind::Serial, 0, {});
    const Expr seen = builder_.bind("seen", cast(i32, neighbour), {});
    builder_.store(make_load(cells, {thread}), fold_back(seen + value), {});
    builder_.close();
  }
  return neighbour;
}

/// Under a condition or in a loop that not all threads pass alike, where no barrier can stand.
Expr Generator::exchange_among_some(const Expr& value) {
  const Buffer cells = builder_.allocate("cells", i32, Scope::Shared, {threads_}, {});
  const Expr own = make_load(cells, {rank()});
  builder_.store(own, value, {});
  const int some = random_.between(2, threads_);
  const int form = random_.between(0, 3);
  switch (form) {
    case 0: builder_.open_if(rank() < some, {}); break;
    case 1: builder_.open_if(value > 0, {}); break;
    case 2: open_while(value + 1); break;
    default: builder_.open_loop(0, rank() % 3, 1, LoopKind::Serial, 0, {});
  }
  const Expr seen = builder_.bind("seen", make_load(cells, {(rank() + 33) % some}), {});
  if (form >= 2 && random_.percent(40)) {
    builder_.open_if(random_.pick({seen > 0, rank() % 4 == 1}), {});
    builder_.jump(random_.percent(50), {});
    builder_.close();
  }
  builder_.store(own, fold_back(seen * 2 + value), {});
  if (random_.percent(30)) {
    const Region row = output(i32, {threads_});
    const Expr thread = rank();
    const Expr old = builder_.atomic(Intrinsic::AtomicAdd, row.at(row.axes(1), {&thread, 1}), seen,
                                     MemoryOrder::Relaxed, {});
    builder_.store(own, fold_back(old), {});
  }
  builder_.close();
  return make_load(cells, {threads_ - 1 - rank()});
}

Expr Generator::shuffle(const Expr& value) {
  using enum Intrinsic;
  if (threads_ % 32 != 0 || first_thread_ % 32 != 0) return value;
  const Expr typed = cast(random_.pick({i32, f32, f16, bf16, i8, i64, f64}), value);
  if (random_.percent(30)) {
    return builder_.warp_reduce(random_.pick({Reduction::Sum, Reduction::Max}), typed, {});
  }
  const Intrinsic kind = random_.pick({ShuffleIndex, ShuffleXor, ShuffleUp, ShuffleDown});
  const int width = random_.pick({32, 32, 16, 4});
  const Expr operand =
      kind == ShuffleIndex && random_.percent(50) ? value + 3 : random_.between(0, width - 1);
  return builder_.shuffle(kind, typed, operand, width, -1, {});
}

Expr Generator::use_local_array(const Expr& value) {
  const int size = random_.pick({1, 3, 4, 8, 16});
  const Type element = type();
  const Buffer array = allocate(element, {size}, Scope::Local);
  const int missing = random_.between(0, 1);
  const Buffer rows = tensor(random_.percent(70) ? element : f32, {threads_ * size - missing});
  builder_.copy(Region{make_address(rows, {rank() * size}), {size}}, array, true, {});

  const LoopKind kind = random_.pick({LoopKind::Serial, LoopKind::Unrolled, LoopKind::Vectorized});
  const bool backwards = kind != LoopKind::Vectorized && random_.percent(30);
  const Expr i = backwards ? builder_.open_loop(size - 1, -1, -3, kind, 0, {})
                           : builder_.open_loop(0, size, 1, kind, 0, {});
  builder_.store(make_load(array, {i}), fold_back(cast(i32, make_load(array, {i})) + value + i),
                 {});
  builder_.close();
  if (random_.percent(50)) return make_load(array, {(value + 3) % size});
  const Buffer total = allocate(i32, {1}, Scope::Local);
  builder_.reduce(random_.pick({Reduction::Sum, Reduction::Min}), array, total, {}, {});
  return make_load(total, {0});
}

/// Each thread has a run of neighbours, of which a condition may keep a part.
Expr Generator::copy_vectors(const Expr& value) {
  const int lanes = random_.pick({2, 4, 4, 6, 8});
  const int size = threads_ * lanes;
  const Type element = any_type();
  const Region from = input(element, {size});
  const Region to = output(random_.percent(70) ? element : f32, {size});
  const int end = size - random_.between(0, size / 2);
  const Expr limit = random_.percent(50) ? scalar(end) : end;
  const Expr i = rank() * lanes + builder_.open_loop(0, lanes, 1, LoopKind::Vectorized, 0, {});
  const Expr keeps = random_.pick<Expr>({true, i<limit, i >= limit, i % 3 != 0, value> 0});
  const Expr source = load_of(from.at(from.axes(1), {&i, 1}));
  const Expr target = load_of(to.at(to.axes(1), {&i, 1}));
  if (random_.percent(50)) {
    builder_.open_if(keeps, {});
    builder_.store(target, source, {});
    builder_.close();
  } else {
    builder_.store(target, select(keeps, source, cast(element, value)), {});
  }
  builder_.close();
  return value;
}

/// Lanes of one warp take different sides, and leave a loop at different times.
Expr Generator::diverge(const Expr& value) {
  const Expr thread = rank();
  const Expr total = make_load(allocate(i32, {1}, Scope::Local), {0});
  builder_.store(total, value, {});
  Expr trip;
  if (random_.percent(50)) {
    trip = builder_.open_loop(0, thread % 5 + value, 1, LoopKind::Serial, 0, {});
  } else {
    trip = make_load(allocate(i32, {1}, Scope::Local), {0});
    builder_.store(trip, 0, {});
    builder_.open_while(trip < thread % 4 + 1, {});
    builder_.store(trip, trip + 1, {});
  }
  builder_.open_if(
      random_.pick({(total + trip) % 3 == 0, thread < 20, thread % 2 == 1 && trip > 1}), {});
  builder_.store(total, total * 2 - thread, {});
  if (random_.percent(70)) builder_.jump(random_.percent(50), {});
  builder_.open_else();
  builder_.store(total, total + trip, {});
  builder_.close();
  builder_.store(total, total + 1, {});
  builder_.close();
  return total;
}

/// A histogram in shared memory.
Expr Generator::count_atomically(const Expr& value) {
  sample_.features.insert("an atomic");
  const Buffer bins = builder_.allocate("bins", random_.pick({i32, f32}), Scope::Shared, {7}, {});
  builder_.fill(bins, 0, {});
  const Expr bin = make_load(bins, {value + 3});
  builder_.atomic(random_.pick({Intrinsic::AtomicAdd, Intrinsic::AtomicMax}), bin, rank() % 5,
                  MemoryOrder::Relaxed, {});
  return bin;
}

/// One element of a tile, outside any parallel loop: all threads see one value.
void Generator::poke_tile() {
  const Tile tile = any_tile();
  std::vector<Expr> index;
  for (const int64_t extent : tile.buffer->extents()) {
    const Expr place = random_.between(0, 200);
    index.push_back((random_.percent(30) ? place + coordinate().value : place) % extent);
  }
  const Expr cell = make_load(tile.buffer, index);
  // A store by only some of a fragment's threads changes only their own copies.
  if (!in_role_ && tile.writable && tile.buffer->scope == Scope::Fragment && random_.percent(50)) {
    return builder_.store(cell, fold_back(cell), {});
  }
  const Expr seen = builder_.bind("seen", fold_back(cell), {});
  const bool branches = random_.percent(40);
  const Shape extents = shape();
  const Buffer result = allocate(i32, extents, home());
  builder_.fill(result, seen, {});
  if (branches) {
    builder_.open_if(seen > 0, {});
    builder_.copy(input(i32, result->extents()), result, true, {});
    builder_.close();
  }
  tiles_.push_back({result});
}

}  // namespace tilewright::fuzz
