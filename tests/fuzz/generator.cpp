#include "generator.h"

#include "support/check.h"

namespace tilewright::fuzz {

Sample generate(uint64_t seed, const std::set<uint64_t>& left_out) {
  return Generator(seed, left_out).finish();
}

Generator::Generator(uint64_t seed, const std::set<uint64_t>& left_out)
    : left_out_(left_out), random_(seed), builder_("fuzzed", {}), tidy_(random_.percent(50)) {}

Sample Generator::finish() {
  threads_ = tidy_ ? random_.pick({128, 128, 128, 256, 256, 64, 384})
                   : random_.pick({32, 64, 96, 128, 128, 160, 192, 256, 48, 20});
  x_.count = random_.pick({1, 1, 2, 2, 3, 5});
  y_.count = x_.count > 3 ? 1 : random_.between(1, 2);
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
  scope([&] { steps(random_.between(1, 5)); });
  if (persistent) builder_.close();
  builder_.close();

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
  switch (random_.between(0, may_nest ? 23 : 16)) {
    case 0: return fresh(&Generator::load);
    case 1: return fresh(&Generator::gather);
    case 2:
    case 3: return fresh(&Generator::compute);
    case 4:
    case 5: return update();
    case 6: return copy_part();
    case 7: return random_.percent(50) ? reshape() : transpose();
    case 8:
    case 9: return reduce();
    case 10: return atomic_tile();
    case 11:
    case 12:
    case 13: return gemm();
    case 14:
    case 15: return in_role_ ? reduce() : thread_code();
    case 16: return poke_tile();
    case 17:
    case 18: return pipelined_gemm();
    case 19:
    case 20: return nested(LoopKind::Pipelined);
    case 21: return nested(random_.pick({LoopKind::Serial, LoopKind::Unrolled}));
    case 22: return branch();
    default: return in_role_ || threads_ < 64 || threads_ % 32 != 0 ? branch() : roles();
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
  const int stages = kind == LoopKind::Pipelined ? random_.between(1, 4) : 0;
  Expr trips = most;
  switch (random_.between(0, 7)) {
    case 0: trips = scalar(random_.between(0, most)); break;
    case 1: trips = (x_.value + y_.value + 1) % (most + 1); break;
    case 2: trips = make_load(tensor(i32, {x_.count}, 0, most), {x_.value}); break;
    default: break;
  }
  if (stages > 0) sample_.features.insert("pipeline");

  const Expr trip = builder_.open_loop(0, trips, 1, kind, stages, {});
  const Coordinate outer = std::exchange(visit_, {visit_.value * most + trip, visit_.count * most});
  const int outer_stages = std::exchange(stages_, stages_ * std::max(stages, 1));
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

/// The sides run at the same time, and own their fragments. So all that they share is read only.
void Generator::roles() {
  sample_.features.insert("roles");
  const std::vector<Tile> outer = tiles_;
  std::erase_if(tiles_, [](const Tile& tile) { return tile.buffer->scope == Scope::Fragment; });
  for (Tile& tile : tiles_) tile.writable = false;
  const int boundary =
      threads_ > 128 && random_.percent(60) ? 128 : 32 * random_.between(1, threads_ / 32 - 1);

  builder_.open_if(builder_.linear_thread_index({}) < boundary, {});
  in_role_ = true;
  ++depth_;
  scope([&] { steps(random_.between(1, 2)); });
  builder_.open_else();
  scope([&] { steps(random_.between(0, 2)); });
  --depth_;
  in_role_ = false;
  builder_.close();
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

Expr Generator::scalar(int64_t value) {
  Expr var = builder_.add_scalar(format("s{}", names_++), i32, {});
  sample_.tensors.emplace_back();
  sample_.sizes.push_back({var, value});
  return var;
}

}  // namespace tilewright::fuzz
