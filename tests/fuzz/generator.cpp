#include "generator.h"

#include "support/check.h"

namespace tilewright::fuzz {

Sample generate(uint64_t seed, const std::set<uint64_t>& left_out) {
  return Generator(seed, left_out).finish();
}

Generator::Generator(uint64_t seed, const std::set<uint64_t>& left_out)
    : left_out_(left_out), random_(seed), builder_("fuzzed", {}), tidy_(random_.percent(50)) {}

void Generator::kernel() {
  threads_ = tidy_ ? random_.pick({128, 128, 128, 256, 256, 64, 384, 512})
                   : random_.pick({32, 64, 96, 128, 128, 160, 192, 256, 48, 20});
  x_.count = random_.pick({1, 2, 2, 2, 3, 5});
  y_.count = random_.percent(3) ? 7 - x_.count : x_.count > 3 ? 1 : random_.between(1, 2);
  shared_bytes_ = 0;
  const Expr columns = random_.percent(25) ? scalar(x_.count) : x_.count;
  const bool persistent = random_.percent(8);
  if (persistent) {
    const Expr block = builder_.open_kernel({2}, {threads_}, {})[0];
    const auto tile = builder_.open_persistent({y_.count, columns}, 2, block, 2, {});
    std::tie(y_.value, x_.value) = std::tie(tile[0], tile[1]);
  } else {
    const auto block = builder_.open_kernel({columns, y_.count}, {threads_}, {});
    std::tie(x_.value, y_.value) = std::tie(block[0], block[1]);
    if (random_.percent(15)) builder_.set_panel(random_.between(1, 4), {});
  }
  if (!persistent && random_.percent(4)) {
    builder_.open_if(uniform_condition(), {});
    builder_.exit_thread({});
    builder_.close();
  }
  scope([&] { steps(random_.percent(15) ? 9 : random_.between(1, 5)); });
  if (persistent) builder_.close();
  builder_.close();
}

Sample Generator::finish() {
  for (int count = random_.percent(4) ? 2 : 1; count > 0; --count) kernel();
  sample_.program = builder_.finish();
  Options& options = sample_.program.options;
  options.warp_specialize = random_.percent(85);
  options.tma = random_.percent(90);
  options.wgmma = random_.percent(90);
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
  const bool may_nest = depth_ < 2 && visit_.count <= 3;
  const auto fresh = [&](auto make) {
    const Type element = type();
    const Shape extents = shape();
    (this->*make)(element, extents, home());
  };
  const auto nested = [&](LoopKind kind) {
    loop(kind, [&](const Expr&) { steps(random_.between(1, 3)); });
  };
  switch (random_.between(0, may_nest ? 30 : 21)) {
    case 0: return fresh(&Generator::load);
    case 1: return fresh(&Generator::gather);
    case 2:
    case 3: return fresh(&Generator::compute);
    case 4: return update();
    case 5: return random_.percent(30) ? update() : update_several();
    case 6: return copy_part();
    case 7: return random_.percent(50) ? reshape() : transpose();
    case 8:
    case 9: return reduce();
    case 10: return atomic_tile();
    case 11:
    case 12:
    case 13: return gemm();
    case 14:
    case 15: return thread_code();
    case 16: return poke_tile();
    case 17: return reload();
    case 18: return random_.percent(40) ? copy_some_rows() : visit_some();
    case 19: return pass_through_global();
    case 20: return view_as_bytes();
    case 21: return gemm_into_part();
    case 22:
    case 23: return pipelined_gemm();
    case 24: return attention();
    case 25:
    case 26: return nested(LoopKind::Pipelined);
    case 27: return nested(random_.pick({LoopKind::Serial, LoopKind::Unrolled}));
    case 28: return branch();
    default: return threads_ < 64 || threads_ % 32 != 0 ? branch() : roles();
  }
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

void Generator::loop(LoopKind kind, FunctionRef<void(const Expr& trip)> body) {
  const int most = random_.between(1, visit_.count > 1 ? 3 : 5);
  const int stages = kind == LoopKind::Pipelined ? random_.pick({1, 2, 2, 3, 3, 4, 12}) : 0;
  Expr trips = most;
  switch (random_.between(0, 7)) {
    case 0: trips = scalar(random_.between(0, most)); break;
    case 1: trips = (x_.value + y_.value + 1) % (most + 1); break;
    case 2: trips = make_load(tensor(i32, {x_.count}, 0, most), {x_.value}); break;
    default: break;
  }
  if (stages > 0) sample_.features.insert("pipeline");

  const Expr trip = kind == LoopKind::Serial && random_.percent(40)
                        ? open_while(trips)
                        : builder_.open_loop(0, trips, 1, kind, stages, {});
  const Coordinate outer = std::exchange(visit_, {visit_.value * most + trip, visit_.count * most});
  // Stages that do not fit are the compiler's to drop.
  const int outer_stages = std::exchange(stages_, stages_ * (stages > 4 ? 1 : std::max(stages, 1)));
  ++depth_;
  const int control = random_.between(0, 19);
  if (control < 3) builder_.open_if(uniform_condition(), {});
  if (control == 0) {
    builder_.jump(random_.percent(50), {});
    builder_.close();
  }
  scope([&] { body(trip); });
  if (control == 1 || control == 2) builder_.close();
  --depth_;
  stages_ = outer_stages;
  visit_ = outer;
  builder_.close();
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
  const std::vector<Tile> outer = tiles_;
  const int first = first_thread_;
  const int all = threads_;
  const int boundary =
      all > 128 && random_.percent(60) ? 128 : 32 * random_.between(1, all / 32 - 1);
  const bool lone = random_.percent(40);
  if (random_.percent(lone ? 30 : 85)) {
    std::erase_if(tiles_, [](const Tile& tile) { return tile.buffer->scope == Scope::Fragment; });
  }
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
  return var;
}

}  // namespace tilewright::fuzz
