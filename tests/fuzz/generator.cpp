#include "generator.h"

#include "support/check.h"

namespace tilewright::fuzz {

Sample generate(uint64_t seed, const std::set<uint64_t>& left_out) {
  return Generator(seed, left_out).finish();
}

Generator::Generator(uint64_t seed, const std::set<uint64_t>& left_out)
    : left_out_(left_out),
      random_(seed),
      builder_("fuzzed", {}),
      tidy_(random_.percent(55)),
      large_(random_.percent(6)),
      for_npu_(seed % 8 == 7) {}

void Generator::kernel() {
  if (for_npu_) return npu_kernel();
  threads_ = tidy_ ? random_.pick({128, 128, 128, 128, 128, 256, 64, 32})
                   : random_.pick({32, 32, 64, 64, 96, 128, 160, 48, 20});
  if (large_) threads_ = random_.pick({128, 128, 160, 192, 256, 256, 256, 384, 512});
  shared_bytes_ = 0;
  const int theme = random_.between(0, 99);
  if (theme < 6) {
    // Enough blocks for the compiler to visit them in another order.
    const int columns = random_.between(2, 3);
    const int64_t m = tidy_ ? 64 : extent();
    return on_grid(columns, random_.between(2, 7), [&] { matmul(m, random_.pick({8, 8, 16})); });
  }
  if (theme < 8) {
    // An accumulator that is too large for its threads.
    threads_ = tidy_ ? 32 : random_.pick({32, 32, 48});
    return on_grid(1, 1, [&] {
      matmul(threads_ * 2, tidy_ ? 112 : 105);
      steps(random_.between(0, 1));
    });
  }
  const int columns = random_.pick({1, 1, 1, 2, 2, 2, 2, 3, 5});
  on_grid(columns, columns < 3 && random_.percent(25) ? 2 : 1, [&] {
    steps(random_.percent(4) ? 7 : random_.pick({1, 1, 2, 2, 2, 3}));
  });
}

void Generator::on_grid(int64_t columns, int64_t rows, FunctionRef<void()> body) {
  const int scopes = open_grid(columns, rows);
  scope(body);
  for (int i = 0; i < scopes; ++i) builder_.close();
}

int Generator::open_grid(int64_t columns, int64_t rows) {
  x_.count = columns;
  y_.count = rows;
  const Expr width = random_.percent(25) ? scalar(columns) : columns;
  const Expr height = random_.percent(10) ? scalar(rows) : rows;
  std::vector<int> threads{threads_};
  if (random_.percent(8)) threads = {threads_ / 4, 2, 2};
  if (random_.percent(8)) {
    const int workers = random_.between(1, 3);
    const Expr block = builder_.open_kernel({workers}, threads, {})[0];
    const auto tile =
        builder_.open_persistent({height, width}, workers, block, random_.between(1, 3), {});
    std::tie(y_.value, x_.value) = std::tie(tile[0], tile[1]);
    return 2;
  }
  const int planes = rows % 2 == 0 && random_.percent(25) ? 2 : 1;
  std::vector<Expr> grid{width, height / planes};
  if (planes > 1) grid.emplace_back(planes);
  const auto block = builder_.open_kernel(grid, threads, {});
  x_.value = block[0];
  y_.value = planes > 1 ? block[2] * (rows / planes) + block[1] : block[1];
  if (random_.percent(15)) builder_.set_panel(random_.between(1, 4), {});
  if (random_.percent(4)) {
    builder_.open_if(uniform_condition(), {});
    builder_.exit_thread({});
    builder_.close();
  }
  return 1;
}

Sample Generator::finish() {
  for (int count = random_.percent(4) ? 2 : 1; count > 0; --count) kernel();
  sample_.program = builder_.finish();
  Options& options = sample_.program.options;
  options.warp_specialize = random_.percent(85);
  options.tma = random_.percent(90);
  options.wgmma = random_.percent(90);
  if (random_.percent(50)) {
    sample_.schedule = random_.between(1, 1'000'000);
    sample_.features.insert("a random schedule");
  }
  return std::move(sample_);
}

/// Each step draws from a sequence of its own.
void Generator::steps(int count) {
  for (int i = 0; i < count; ++i) {
    const uint64_t id = random_.bits();
    if (left_out_.contains(id)) continue;
    sample_.steps.push_back(id);
    const Random outer = std::exchange(random_, Random(id));
    step();
    random_ = outer;
  }
}

void Generator::step() {
  if (for_npu_) return npu_step();
  const auto nested = [&](LoopKind kind) {
    loop(kind, [&](const Expr&) { steps(random_.pick({1, 1, 2, 2, 3})); });
  };
  const bool may_nest = depth_ == 0 || (depth_ == 1 && visit_.count <= 3 && random_.percent(50));
  const int choice = random_.between(0, may_nest ? 99 : 62);
  if (!in_role_ && random_.percent(3)) builder_.sync_threads({});
  if (choice < 36) return plain_step();
  if (choice < 44) return expert_step();
  if (choice < 54) return thread_code();
  if (choice < 61) return gemm();
  if (choice < 63) return gemm_into_part();
  if (choice < 71) return pipelined_gemm();
  if (choice < (tidy_ && threads_ % 128 == 0 ? 80 : 74)) return attention();
  if (choice < 86) return nested(LoopKind::Pipelined);
  if (choice < 90)
    return nested(random_.pick({LoopKind::Serial, LoopKind::Serial, LoopKind::Unrolled}));
  if (choice < 93 || threads_ < 64 || threads_ % 32 != 0 || first_thread_ % 32 != 0)
    return branch();
  roles();
}

void Generator::plain_step() {
  using G = Generator;
  if (random_.percent(20)) {
    const auto make = random_.pick({&G::load, &G::load, &G::gather, &G::compute, &G::compute});
    const Type element = make == &G::compute ? type() : any_type();
    const Shape extents = shape();
    (this->*make)(element, extents, home());
    return;
  }
  const auto change = random_.pick({&G::update,
                                    &G::update,
                                    &G::update_several,
                                    &G::scatter,
                                    &G::copy_part,
                                    &G::reshape,
                                    &G::transpose,
                                    &G::reduce,
                                    &G::reduce,
                                    &G::reduce,
                                    &G::atomic_tile,
                                    &G::atomic_tile,
                                    &G::poke_tile,
                                    &G::reload,
                                    &G::copy_some_rows,
                                    &G::visit_some,
                                    &G::pass_through_global,
                                    &G::view_as_bytes,
                                    &G::convert_numbers,
                                    &G::visit_some,
                                    &G::reduce_part,
                                    &G::atomic_tickets,
                                    &G::store_twice});
  (this->*change)();
}

void Generator::scope(FunctionRef<void()> body) {
  const size_t outer = tiles_.size();
  body();
  for (size_t i = outer; i < tiles_.size(); ++i) {
    // Tiles that are only operands leave the compiler the most freedom, so not all are stored.
    const uint64_t id = random_.bits();
    if (left_out_.contains(id) || (i + 1 < tiles_.size() && !tiles_[i].wide && id % 4 != 0))
      continue;
    sample_.steps.push_back(id);
    const Random rest = std::exchange(random_, Random(id));
    store(tiles_[i]);
    random_ = rest;
  }
  tiles_.resize(outer);
}

void Generator::loop(LoopKind kind, FunctionRef<void(const Expr& trip)> body, int stages) {
  const int most = random_.between(1, visit_.count > 1 ? 3 : 5);
  if (kind == LoopKind::Pipelined && stages == 0)
    stages = random_.pick({1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5, large_ ? 12 : 7});
  Expr trips = most;
  switch (random_.between(0, 7)) {
    case 0: trips = scalar(random_.between(0, most)); break;
    case 1: trips = (x_.value + y_.value + 1) % (most + 1); break;
    case 2: trips = make_load(tensor(i32, {x_.count}, 0, most), {x_.value}); break;
    case 3: trips = min(random_.pick({x_, x_, y_}).value + 1, most); break;
    default: break;
  }
  if (stages > 0) sample_.features.insert("a pipeline");

  // The trip may also be kept in a variable, as a running offset is.
  Expr counter;
  if (random_.percent(10)) {
    const Scope scope = random_.pick({Scope::Local, Scope::Local, Scope::Shared, Scope::Fragment});
    counter = make_load(allocate(i32, {1}, scope), {0});
    builder_.fill(counter->buffer, 0, {});
  }

  Expr trip = kind == LoopKind::Serial && random_.percent(40) ? open_while(trips)
                                                              : open_counted(trips, kind, stages);
  const int counts = counter.defined() ? random_.between(1, 2) : 0;
  const auto count = [&] { builder_.fill(counter->buffer, counter + 1, {}); };
  if (counts != 0) trip = builder_.bind("counted", counter, {});
  if (counts == 1) count();
  const Coordinate outer = std::exchange(visit_, {visit_.value * most + trip, visit_.count * most});
  // Stages that do not fit are the compiler's to drop.
  const int outer_stages = std::exchange(stages_, stages_ * (stages > 5 ? 1 : std::max(stages, 1)));
  ++depth_;
  const int control = random_.between(counts == 2 ? 1 : 0, 16);
  if (control < 3) builder_.open_if(uniform_condition(), {});
  if (control == 0) {
    builder_.jump(random_.percent(50), {});
    builder_.close();
  }
  scope([&] { body(trip); });
  if (control == 1 || control == 2) builder_.close();
  if (counts == 2) count();
  --depth_;
  stages_ = outer_stages;
  visit_ = outer;
  builder_.close();
}

Expr Generator::open_counted(const Expr& trips, LoopKind kind, int stages) {
  if (random_.percent(85)) return builder_.open_loop(0, trips, 1, kind, stages, {});
  const Expr start = random_.pick<Expr>({-3, 5, x_.value, cast(i64, y_.value + 1)});
  const int stride = random_.pick({1, 2, 3, -1, -3});
  const Expr stop = start + trips * stride - stride / 2;
  return (builder_.open_loop(start, stop, stride, kind, stages, {}) - start) / stride;
}

Expr Generator::open_while(const Expr& trips) {
  const Expr counter = make_load(allocate(i32, {1}, Scope::Local), {0});
  builder_.store(counter, 0, {});
  builder_.open_while(counter < trips, {});
  Expr trip = builder_.bind("trip", counter, {});
  builder_.store(counter, trip + 1, {});
  return trip;
}

void Generator::branch() {
  sample_.features.insert("a branch");
  builder_.open_if(uniform_condition(), {});
  ++depth_;
  scope([&] { steps(random_.between(1, 2)); });
  if (random_.percent(50)) {
    builder_.open_else();
    scope([&] { steps(1); });
  }
  --depth_;
  builder_.close();
}

/// Two sides run at the same time, so they may only read the tiles around them. A lone one may also
/// write them.
void Generator::roles() {
  sample_.features.insert("roles");
  if (tiles_.empty() && random_.percent(50)) any_tile();
  const std::vector<Tile> outer = tiles_;
  const int first = first_thread_;
  const int all = threads_;
  const bool lone = random_.percent(50);
  int boundary = all > 128 && random_.percent(60) ? 128 : 32 * random_.between(1, all / 32 - 1);
  if (lone && random_.percent(15)) boundary = random_.between(12, all - 12);
  if (random_.percent(lone ? 15 : 70)) {
    std::erase_if(tiles_, [](const Tile& tile) { return tile.buffer->scope == Scope::Fragment; });
  }
  std::erase_if(tiles_, [](const Tile& tile) { return tile.placed; });
  for (Tile& tile : tiles_) tile.writable &= lone;

  const bool low_first = random_.percent(60);
  const Expr also = lone && random_.percent(25) ? coordinate().value != 1 : true;
  builder_.open_if(also && (low_first ? rank() < boundary : rank() >= boundary), {});
  const auto side = [&](bool low) {
    first_thread_ = low ? first : first + boundary;
    threads_ = low ? boundary : all - boundary;
    scope([&] {
      if (!tiles_.empty() && random_.percent(40)) store(random_.pick(tiles_));
      steps(random_.between(1, 2));
    });
  };
  const bool was_in_role = std::exchange(in_role_, true);
  ++depth_;
  side(low_first);
  if (!lone) {
    builder_.open_else();
    side(!low_first);
  }
  --depth_;
  builder_.close();
  in_role_ = was_in_role;
  first_thread_ = first;
  threads_ = all;
  tiles_ = outer;
}

Expr Generator::uniform_condition() {
  const Coordinate on = visit_.count > 1 && random_.percent(70) ? visit_ : coordinate();
  switch (random_.between(0, 3)) {
    case 0: return (on.value + x_.value) % 2 == 0;
    case 1: return on.value < scalar(random_.between(0, 3));
    case 2: return on.value != 1;
    default: return make_load(tensor(i32, {on.count}), {on.value}) >= 0;
  }
}

Generator::Coordinate Generator::coordinate() { return random_.pick({x_, y_, visit_, visit_, {}}); }

Expr Generator::disguise(const Expr& value) {
  const Scope scope = random_.pick({Scope::Local, Scope::Local, Scope::Shared, Scope::Fragment});
  if (random_.percent(20)) return cast(i64, value);
  const Buffer cell = allocate(i32, {1}, scope);
  builder_.fill(cell, value, {});
  return builder_.bind("known", make_load(cell, {0}), {});
}

Expr Generator::scalar(int64_t value) {
  Expr var = builder_.add_scalar(format("s{}", names_++), i32, {});
  sample_.tensors.emplace_back();
  sample_.sizes.push_back({var, value});
  if (builder_.in_kernel() && random_.percent(20)) {
    const int n = random_.pick({2, 4, 8});
    builder_.assume(random_.pick({var >= value, var <= value, var % n == Expr(value) % n}), {});
  }
  return var;
}

}  // namespace tilewright::fuzz
